"""CSV, Parquet and Arrow."""

import csv
from collections.abc import Iterator, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

from bytelatent.data.formats.streams import BadRecord, Record, Stream, decode, lines, too_large

_ROWS_AT_ONCE = 256


def read_csv(stream: Stream, limit: int, wanted: Sequence[str], is_tsv: bool) -> Iterator[Record]:
    """The header decides among commas, semicolons and tabs."""
    problems: list[BadRecord] = []  # of the lines of the row that is being read

    def text_lines() -> Iterator[str]:
        for number, line in lines(stream.file, limit):
            if line is None:  # its quotes are unknown, and so is where the next row starts
                raise ValueError(f"line {number}: {too_large(limit)}")
            try:
                yield decode(line).replace("\r\n", "\n")
            except BadRecord as problem:
                problems.append(problem)
                yield line.decode(errors="replace")

    remaining, opening = text_lines(), []
    for line in remaining:
        opening.append(line)
        if line.strip():
            break
    delimiter = max("\t,;" if is_tsv else ",;\t", key="".join(opening).count)
    reader, header = csv.reader(chain(opening, remaining), delimiter=delimiter, strict=True), None
    while True:
        number, usual_limit = reader.line_num + 1, csv.field_size_limit(limit)
        try:
            row = next(reader, None)
        except csv.Error as error:
            cause = too_large(limit) if "field limit" in str(error) else f"not valid CSV ({error})"
            raise ValueError(f"line {number}: {cause}") from None
        finally:
            csv.field_size_limit(usual_limit)  # it is the whole process's
        if row is None:
            return
        if header is None:
            header = [name.strip() for name in row] if any(map(str.strip, row)) else None
            if twice := [name for name in wanted if (header or []).count(name) > 1]:
                raise ValueError(f"its header has the column {twice[0]} twice")
        elif problems or any(map(str.strip, row)):
            if any(row[len(header) :]) or len(row) < len(header):
                cause = f"it has {len(row)} cell(s), and the header has {len(header)}"
                problems.append(BadRecord(f"{cause}. Put quotes around text with {delimiter!r}."))
            if delimiter == "\t" and any(_holds_whole_rows(cell, len(header)) for cell in row):
                problems.append(
                    BadRecord("a quote has swallowed rows. Quote cells that hold quotes.")
                )
            yield Record(number, problems[0] if problems else dict(zip(header, row, strict=False)))
        problems.clear()


def _holds_whole_rows(cell: str, columns: int) -> bool:
    """Many programs write TSV without quoting, and there an opening quote means nothing."""
    later = cell.split("\n")[1:]
    are_rows = (line.count("\t") == columns - 1 and line[0] != "\t" for line in later)
    return columns > 1 and bool(later) and all(are_rows)


def read_parquet(path: Path, limit: int, wanted: Sequence[str]) -> Iterator[Record]:
    from pyarrow import parquet

    with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        columns = _columns(file.schema_arrow.names, wanted)
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            if group.total_byte_size > limit * max(1, group.num_rows):
                raise ValueError(f"on average in one of its row groups, {too_large(limit)}")
        batches = file.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
        yield from _rows(batches, limit)


def read_arrow(path: Path, limit: int, wanted: Sequence[str]) -> Iterator[Record]:
    """The file format, or the stream format that Hugging Face's datasets writes."""
    import pyarrow

    with pyarrow.memory_map(str(path)) as file:
        is_file = file.read_at(6, 0) == b"ARROW1"
        reader = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(file)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        columns = _columns(reader.schema.names, wanted)
        yield from _rows((batch.select(columns) for batch in batches), limit)


def _columns(names: list[str], wanted: Sequence[str]) -> list[str]:
    """All of them if none is wanted or there, so that an error can list them."""
    return [name for name in names if name.lower() in map(str.lower, wanted)] or names


def _rows(batches: Iterator[Any], limit: int) -> Iterator[Record]:
    numbers = count(1)
    for batch in batches:
        batch.validate(full=True)  # damaged offsets would crash the process
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            rows = batch.slice(start, _ROWS_AT_ONCE)
            for part in (
                [rows] if rows.nbytes <= limit else (rows[n : n + 1] for n in range(len(rows)))
            ):
                for fields in part.to_pylist() if part.nbytes <= limit else [too_large(limit)]:
                    yield Record(next(numbers), fields)
