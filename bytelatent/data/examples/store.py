"""A source's examples, encoded once into the cache."""

import logging
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray

from bytelatent.core.errors import UserError
from bytelatent.data.cache_entries import CacheEntry
from bytelatent.data.chat import Refusal
from bytelatent.data.chat.messages import parsed
from bytelatent.data.examples.encoding import Encoder
from bytelatent.data.examples.example import CELL, Example
from bytelatent.data.examples.fields import TableRow, is_null, without_nulls
from bytelatent.data.examples.shapes import READ, Dropped
from bytelatent.data.formats.reading import Skipped, format_of, place_of, read_records
from bytelatent.data.formats.streams import BadRecord
from bytelatent.data.sources import Source, cuts_of
from bytelatent.system.files import read_json, replacing, write_json

logger = logging.getLogger(__name__)

_VERSION = 3
_REPORT_EVERY = 50_000


class Store:
    """Of some files, under a name that follows their sizes and times and the encoder's settings."""

    def __init__(self, paths: Sequence[Path], encoder: Encoder) -> None:
        if tokenized := [path for path in paths if format_of(path.name) == "megatron"]:
            raise UserError(f"{tokenized[0]} has no examples. It is for objective=next_token.")
        settings = _VERSION, encoder.settings, encoder.config.max_record_mb
        self._paths, self._encoder = paths, encoder
        self._entry = CacheEntry("examples", paths, settings)
        self._entry.build(self._build)
        self.summary: dict[str, Any] = read_json(self._entry.file("json"))
        Skipped(**self.summary["skipped"]).check(encoder.config)
        self.ends: NDArray[np.int64] = np.frombuffer(self._read("ends"), np.int64).reshape(-1, 2)
        """[examples + 1, 2]: where each starts among the cells, and among the notes."""

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, number: int) -> Example:
        start, stop = (self.ends[number : number + 2, 0] * CELL.itemsize).tolist()
        return Example(np.frombuffer(self._read("cells", start, stop - start), CELL).copy())

    def check_files(self, turn: int) -> None:
        """The examples come from the cache, but a resume would read the files that are there."""
        self._entry.check_some_inputs(turn)

    def note(self, number: int) -> dict[str, Any]:
        """Its `place` in the user's files, and of a prompt its whole `record`."""
        start, stop = self.ends[number : number + 2, 1].tolist()
        return orjson.loads(self._read("notes", start, stop - start))

    def _read(self, extension: str, start: int = 0, size: int = -1) -> bytes:
        """The cache may be deleted under a run, and is then filled again."""
        path = self._entry.file(extension)
        try:
            return _bytes_of(path, start, size)
        except OSError:
            logger.warning("%s is gone from the cache, so the examples are encoded again.", path)
        self._rebuild(path)
        try:
            return _bytes_of(path, start, size)
        except OSError as error:
            raise UserError(
                f"Cannot read {path}: {error.strerror}. Set BYTELATENT_CACHE to a folder that "
                "lasts, and run the command again."
            ) from None

    def _rebuild(self, missing: Path) -> None:
        def build_the_same() -> None:
            self._build(expected_digest=self.summary["digest"])

        with suppress(OSError):  # The build reports a folder that cannot be written.
            missing.parent.mkdir(parents=True, exist_ok=True)
            if not missing.exists():
                self._entry.file("json").unlink(missing_ok=True)
        self._entry.build(build_the_same)

    def _build(self, expected_digest: str | None = None) -> None:
        with (
            replacing(self._entry.file("cells")) as cells,
            replacing(self._entry.file("notes")) as notes,
        ):
            ends, summary = self._encode(cells, notes)
            if expected_digest not in (None, summary["digest"]):
                raise UserError(
                    f"{self._paths[0]} or another file of its source has changed under the run, "
                    "and the cache no longer has its examples. Restore the files, and run the "
                    "command again."
                )
        with replacing(self._entry.file("ends")) as file:
            file.write(ends)
        write_json(self._entry.file("json"), summary)

    def _encode(self, cells: BinaryIO, notes: BinaryIO) -> tuple["array[int]", dict[str, Any]]:
        config, ends, digest = self._encoder.config, array("q", [0, 0]), xxhash.xxh3_64()
        skipped, counts, firsts = Skipped(), Counter[str](), dict[str, str]()
        records_digest = xxhash.xxh3_64()
        for path in self._paths:
            is_columnar = format_of(path.name) in ("parquet", "arrow")
            for record in read_records(path, config, skipped=skipped, unique=READ):
                place, remarks = place_of(path, record), list[str]()
                try:
                    if isinstance(record.fields, BadRecord):
                        raise record.fields
                    fields = record.fields
                    if is_columnar:
                        fields = TableRow({name: without_nulls(fields[name]) for name in fields})
                    example, remarks = self._encoder(fields)
                except RecursionError:
                    skipped.add_bad(f"{place}: it is nested too deeply.", config)
                except (BadRecord, Refusal) as problem:
                    skipped.add_bad(f"{place}: {problem}", config)
                except Dropped as reason:
                    remarks = [f"{reason}, and are dropped"]
                else:
                    kept = record.fields if self._encoder.kind == "prompts" else None
                    records_digest.update(_in_any_format(fields) if kept else b"")
                    digest.update(content := example.cells.tobytes())
                    cells.write(content)
                    notes.write(_as_json({"place": place, "record": kept}))
                    ends.extend((cells.tell() // CELL.itemsize, notes.tell()))
                    if len(ends) // 2 % _REPORT_EVERY == 0:
                        logger.info("Encoded %d examples. This happens once.", len(ends) // 2)
                for remark in dict.fromkeys(remarks):
                    counts[remark] += 1
                    firsts.setdefault(remark, place)
        remarks = [f"{n} example(s) {why} (the first: {firsts[why]})" for why, n in counts.items()]
        return ends, {
            "skipped": asdict(skipped),
            "remarks": remarks,
            "digest": digest.hexdigest(),
            # A reward reads a prompt's other fields, such as its answer.
            "records_digest": records_digest.hexdigest(),
        }


def _in_any_format(record: Mapping[str, Any]) -> bytes:
    """The same for a record as JSON, a CSV file or a table of pandas gives it."""
    return _as_json(
        sorted(
            (name.strip().lower(), str(parsed(value)).removesuffix(".0"))
            for name, value in record.items()
            if not is_null(value) and value != ""
        )
    )


def _bytes_of(path: Path, start: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(size)


def _as_json(value: object) -> bytes:
    """A table's cells may hold dates and bytes."""
    return orjson.dumps(value, default=str)


@dataclass(frozen=True)
class Examples:
    """Those of a source that are for training, or for validation."""

    store: Store
    numbers: range

    @classmethod
    def open(cls, source: Source, encoder: Encoder, held_out: bool = False) -> "Examples":
        paths = source.validation if held_out and source.validation else source.training
        store = Store(paths, encoder)
        split = None if source.validation else source.config.split
        numbers = range(*cuts_of(len(store), split)[held_out:][:2]) if split else range(len(store))
        remarks = store.summary["remarks"]
        if skipped := Skipped(**store.summary["skipped"]):
            remarks = [*remarks, f"skipping {skipped}"]
        if not numbers:
            causes = "; ".join(remarks) or "there are no records, or too few for data.split"
            raise UserError(f"The source {source.name} gives no example: {causes}.")
        for remark in remarks if split is None or not held_out else ():
            logger.warning("The source %s: %s", source.name, remark)
        return cls(store, numbers)

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.store.ends[self.numbers.start : self.numbers.stop + 1, 0])
