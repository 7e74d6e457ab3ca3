"""A source's examples, encoded once into the cache."""

import logging
import os
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray

from bytelatent.core.errors import UserError
from bytelatent.core.files import read_json, replacing, write_json
from bytelatent.data.cache_entries import CacheEntry
from bytelatent.data.chat import Refusal
from bytelatent.data.examples.encoding import Encoder
from bytelatent.data.examples.example import CELL, Example
from bytelatent.data.examples.shapes import Dropped
from bytelatent.data.formats.reading import Skipped, format_of, place_of, read_records
from bytelatent.data.formats.streams import BadRecord
from bytelatent.data.sources import Source, cuts_of

logger = logging.getLogger(__name__)

_VERSION = 1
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

    @cached_property
    def ends(self) -> NDArray[np.int64]:
        """[examples + 1, 2]: where each starts among the cells, and among the notes."""
        return np.fromfile(self._entry.file("ends"), np.int64).reshape(-1, 2)

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, number: int) -> Example:
        start, stop = self.ends[number : number + 2, 0]
        offset = int(start) * CELL.itemsize
        return Example(np.fromfile(self._entry.file("cells"), CELL, stop - start, offset=offset))

    def note(self, number: int) -> dict[str, Any]:
        """Its `place` in the user's files, and of a prompt its whole `record`."""
        start, stop = self.ends[number : number + 2, 1].tolist()
        with self._entry.file("notes").open("rb") as file:
            return orjson.loads(os.pread(file.fileno(), stop - start, start))

    def _build(self) -> None:
        with (
            replacing(self._entry.file("cells")) as cells,
            replacing(self._entry.file("notes")) as notes,
        ):
            ends, summary = self._encode(cells, notes)
        with replacing(self._entry.file("ends")) as file:
            file.write(ends)
        write_json(self._entry.file("json"), summary)

    def _encode(self, cells: BinaryIO, notes: BinaryIO) -> tuple["array[int]", dict[str, Any]]:
        config, ends, digest = self._encoder.config, array("q", [0, 0]), xxhash.xxh3_64()
        skipped, counts, firsts = Skipped(), Counter[str](), dict[str, str]()
        for path in self._paths:
            for record in read_records(path, config):
                place, remarks = place_of(path, record), list[str]()
                try:
                    if isinstance(record.fields, BadRecord):
                        raise record.fields
                    example, remarks = self._encoder(record.fields)
                except (BadRecord, Refusal) as problem:
                    skipped.add_bad(f"{place}: {problem}", config)
                except Dropped as reason:
                    remarks = [f"{reason}, and are dropped"]
                else:
                    kept = record.fields if self._encoder.kind == "prompts" else None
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
        return ends, {"skipped": asdict(skipped), "remarks": remarks, "digest": digest.hexdigest()}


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
        if (skipped := Skipped(**store.summary["skipped"])).bad:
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
