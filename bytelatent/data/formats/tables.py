"""Parquet and Arrow."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from bytelatent.data.formats.streams import MAX_NESTING, Record, too_deep, too_large

_ROWS_AT_ONCE = 256


def check_names(names: Sequence[str], wanted: Collection[str]) -> None:
    """Refuses a column that is read and named twice, since either could be meant."""
    read = [name.lower() for name in wanted]
    for name, times in Counter(names).items():
        if name and times > 1 and (not read or name.lower() in read):
            raise ValueError(f"its header has the column {name} twice. Rename or delete one")


def read_parquet(path: Path, limit: int, wanted: Sequence[str]) -> Iterator[Record]:
    from pyarrow import parquet

    with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        columns = _columns(file.schema_arrow, wanted)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if (row_bytes := max(map(_mean_row_bytes, groups), default=1)) > limit:
            raise ValueError(f"on average in one of its row groups, {too_large(limit)}")
        rows_at_once = min(_ROWS_AT_ONCE, int(limit / row_bytes))
        batches = file.iter_batches(rows_at_once, columns=columns, use_threads=False)
        yield from _rows(batches, limit)


def _mean_row_bytes(group: Any) -> float:
    """At least. A run of equal values takes no room in the file, so the values are counted too."""
    values = sum(group.column(number).num_values for number in range(group.num_columns))
    return max(1, group.total_byte_size, values) / max(1, group.num_rows)


def read_arrow(path: Path, limit: int, wanted: Sequence[str]) -> Iterator[Record]:
    """The file format, or the stream format that Hugging Face's datasets writes."""
    import pyarrow

    with pyarrow.memory_map(str(path)) as file:
        is_file = file.read_at(6, 0) == b"ARROW1"
        reader = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(file)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        columns = _columns(reader.schema, wanted)
        yield from _rows((batch.select(columns) for batch in batches), limit)


def _columns(schema: Any, wanted: Sequence[str]) -> list[str]:
    """All of them if none is wanted or there, so that an error can list them."""
    check_names(schema.names, wanted)
    names = [name for name in schema.names if name.lower() in map(str.lower, wanted)]
    level = [field.type for field in schema if field.name in names or not names]
    for _ in range(MAX_NESTING):
        level = [kind.field(number).type for kind in level for number in range(kind.num_fields)]
    if level:
        raise too_deep()
    return names or schema.names


def _rows(batches: Iterator[Any], limit: int) -> Iterator[Record]:
    numbers = count(1)
    for batch in batches:
        batch.validate(full=True)  # damaged offsets would crash the process
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            rows = batch.slice(start, _ROWS_AT_ONCE)
            for part in (
                [rows] if rows.nbytes <= limit else (rows[n : n + 1] for n in range(len(rows)))
            ):
                if part.nbytes > limit:
                    yield Record(next(numbers), too_large(limit))
                    continue
                for fields in part.to_pylist(maps_as_pydicts="strict"):
                    yield Record(next(numbers), fields)
