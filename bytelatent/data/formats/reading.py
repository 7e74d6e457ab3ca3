"""Any file's records, and their texts."""

import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from bytelatent.core.errors import UserError
from bytelatent.data.config import ReadingConfig
from bytelatent.data.formats.csv_records import WrongHeader, read_csv
from bytelatent.data.formats.json_records import read_json
from bytelatent.data.formats.plain_text import read_raw, read_text
from bytelatent.data.formats.streams import BadRecord, Record, open_stream
from bytelatent.data.formats.tables import read_arrow, read_parquet

Format = Literal["json", "csv", "parquet", "arrow", "text", "megatron"]
_FORMATS: dict[str, Format] = {
    **dict.fromkeys(("jsonl", "json", "ndjson"), "json"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
    **dict.fromkeys(("arrow", "feather"), "arrow"),
    **dict.fromkeys(("txt", "text", "md"), "text"),
    "parquet": "parquet",
    "idx": "megatron",
}
EXTENSION = re.compile(rf"\.({'|'.join(_FORMATS)})(\.gz|\.zstd?)?$", re.IGNORECASE)
_EXAMPLES_KEPT = 3


def format_of(name: str) -> Format | None:
    return _FORMATS[match[1].lower()] if (match := EXTENSION.search(name)) else None


def read_records(
    path: Path,
    config: ReadingConfig,
    wanted: Sequence[str] = (),
    skipped: "Skipped | None" = None,
    unique: Collection[str] = (),
) -> Iterator[Record]:
    """A file of no known extension is read as JSON. A table gives only the `wanted` columns.

    A CSV file's repeated headers are counted in `skipped`. Its header may not repeat a name that
    is `unique`: by default those that are wanted, or without any, all.
    """
    kind, limit = format_of(path.name), int(min(config.max_record_mb, 1e9) * 1e6)
    skipped = Skipped() if skipped is None else skipped
    try:
        if config.text_unit == "bytes" and kind in ("text", None):
            yield read_raw(path, limit, config.text_fields[0])
            return
        if kind in ("parquet", "arrow"):
            yield from _read_columnar(path, kind, limit, wanted)
            return
        with open_stream(path) as stream:
            if kind == "text":
                yield from read_text(stream, limit, config.text_unit, config.text_fields[0])
            elif kind == "csv":
                is_tsv, on_repeat = ".tsv" in path.name.lower(), skipped.add_header
                for record in read_csv(stream, limit, wanted, unique or wanted, is_tsv, on_repeat):
                    # To offer data.max_bad_records for this would be to offer losing the file.
                    if isinstance(record.fields, WrongHeader) and not config.max_bad_records:
                        raise UserError(f"{path}: {record.fields}")
                    yield record
            else:
                yield from read_json(stream, limit)
    except (OSError, EOFError, ValueError, RecursionError, zlib.error) as error:
        cause = str(getattr(error, "strerror", None) or error).partition("\n")[0][:300].rstrip(".")
        has_remedy = type(error) in (ValueError, BadRecord) and ". " in cause
        remedy = "" if has_remedy else " Mend the file, or fetch it again."
        raise UserError(f"Cannot read {path}: {cause}.{remedy}") from None


def _read_columnar(path: Path, kind: Format, limit: int, wanted: Sequence[str]) -> Iterator[Record]:
    import pyarrow

    try:
        yield from (read_parquet if kind == "parquet" else read_arrow)(path, limit, wanted)
    except MemoryError:
        raise ValueError(
            "one of its batches of rows does not fit in memory. Write it in smaller ones, "
            f"without records larger than data.max_record_mb={limit / 1e6:g}"
        ) from None
    except (pyarrow.ArrowException, LookupError, OverflowError) as error:
        raise OSError(str(error)) from None


def place_of(path: Path, record: Record) -> str:
    unit = "row" if format_of(path.name) in ("parquet", "arrow") else "line"
    return f"{path}, {unit} {record.number}"


def read_all_fields(path: Path) -> Iterator[dict[str, Any]]:
    """For a file in which every record counts."""
    for record in read_records(path, ReadingConfig()):
        if isinstance(record.fields, BadRecord):
            raise UserError(f"{place_of(path, record)}: {record.fields}")
        yield record.fields


@dataclass
class Skipped:
    """The records that gave no document."""

    empty: int = 0
    bad: int = 0
    examples: list[str] = field(default_factory=list)
    headers: int = 0
    """Repetitions of a CSV file's header."""

    def __bool__(self) -> bool:
        return bool(self.empty or self.bad or self.headers)

    def __add__(self, other: "Skipped") -> "Skipped":
        examples = (self.examples + other.examples)[:_EXAMPLES_KEPT]
        headers = self.headers + other.headers
        return Skipped(self.empty + other.empty, self.bad + other.bad, examples, headers)

    def add_header(self) -> None:
        self.headers += 1

    def add_bad(self, description: str, config: ReadingConfig) -> None:
        self.bad += 1
        if len(self.examples) < _EXAMPLES_KEPT:
            self.examples.append(description)
        self.check(config)

    def check(self, config: ReadingConfig) -> None:
        if self.bad > (most := config.max_bad_records):
            remedy = (
                f"That makes more than data.max_bad_records={most}."
                if most
                else ("To skip such records, set data.max_bad_records.")
            )
            raise UserError("\n".join([*self.examples, remedy]))

    def __str__(self) -> str:
        counts = [f"{self.headers} repeated header(s)"] if self.headers else []
        if self.empty or self.bad or not counts:
            counts.append(f"{self.empty} empty and {self.bad} bad record(s)")
        return "\n  ".join([", ".join(counts), *self.examples])


def read_texts(
    path: Path, config: ReadingConfig, skipped: Skipped
) -> Iterator[tuple[str, tuple[int, int] | None]]:
    """Each document, with its record's span. Counts the other records in `skipped`."""
    names = config.text_fields
    for record in read_records(path, config, names, skipped):
        try:
            text = text_of(record.fields, names)
        except BadRecord as problem:
            skipped.add_bad(f"{place_of(path, record)}: {problem}", config)
            continue
        if text:
            yield text, record.span
        else:
            skipped.empty += 1


def text_of(fields: dict[str, Any] | BadRecord, names: Sequence[str]) -> str:
    if isinstance(fields, BadRecord):
        raise fields
    for name in names:
        if isinstance(text := fields.get(name), str):
            return text
    for name, text in fields.items():  # as a spreadsheet's header may spell it
        if isinstance(text, str) and name.lower() in map(str.lower, names):
            return text
    remedy = "If the text is in another field, set data.text_field."
    if any(isinstance(value, dict | list) for value in fields.values()):
        remedy += (
            " If it holds many documents, write each as a record of its own, "
            "as pandas does with orient='records'."
        )
    raise BadRecord(
        f"it has no string in {' or '.join(map(repr, names))} (its fields are "
        f"{str(list(fields)[:10])[:200]}). {remedy}"
    )
