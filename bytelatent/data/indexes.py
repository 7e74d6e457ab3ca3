"""Files, read through once so that any document can be read by its number."""

import struct
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from bytelatent.data.cache_entries import CacheEntry
from bytelatent.data.config import ReadingConfig
from bytelatent.data.formats import megatron
from bytelatent.data.formats.json_records import parse_line
from bytelatent.data.formats.reading import Skipped, format_of, read_texts, text_of
from bytelatent.system.files import read_json, replacing, write_json

# Text, or the tokens of data that is tokenized already.
Document = str | NDArray[Any]

_INDEX_VERSION = 3
_SPAN = struct.Struct("=QQ")
_SPANS_PER_WRITE = 2**16
_TEXT_FILES_PER_INDEX = 4096


@dataclass
class Contents:
    """Sums of the documents' hashes. They do not depend on encodings, or on cuts between files."""

    documents: int = 0
    total: int = 0
    ordered: int = 0
    """Each hash times its document's place."""

    def add(self, content: Any) -> None:
        hashed = xxhash.xxh3_64_intdigest(content)
        self.documents += 1
        self.total += hashed
        self.ordered += self.documents * hashed

    def __add__(self, later: "Contents") -> "Contents":
        ordered = self.ordered + later.ordered + self.documents * later.total
        return Contents(self.documents + later.documents, self.total + later.total, ordered)


@dataclass
class Summary:
    contents: Contents = field(default_factory=Contents)
    skipped: Skipped = field(default_factory=Skipped)
    id_range: tuple[int, int] = (0, 0)
    """Of tokenized data."""
    text_bytes: int = 0
    tokens: int = 0
    """Of tokenized data."""
    is_copied: bool = False
    """Whether the texts are read from a copy in the cache."""
    file_ends: list[int] = field(default_factory=list)
    """For each file of texts, the documents up to its end."""


class Index(ABC):
    def __init__(self, paths: Sequence[Path], settings: object) -> None:
        self.paths, self._entry = paths, CacheEntry("indexes", paths, (_INDEX_VERSION, settings))
        self.size = sum(size for size, _ in self._entry.stamps)

    @property
    def is_built(self) -> bool:
        return self._entry.is_built

    def build(self) -> None:
        """Checks every record, so that none fails a run later."""
        self._entry.build(lambda: write_json(self._entry.file("json"), asdict(self._scan())))

    @cached_property
    def summary(self) -> Summary:
        saved = read_json(self._entry.file("json"))
        return Summary(Contents(**saved.pop("contents")), Skipped(**saved.pop("skipped")), **saved)

    def __len__(self) -> int:
        return self.summary.contents.documents

    @abstractmethod
    def _scan(self) -> Summary: ...

    @abstractmethod
    def __getitem__(self, number: int) -> Document: ...


class TextIndex(Index):
    """The start and end of each document, as pairs of uint64: of its line in a plain JSONL file,
    or else of its text in a copy, since other formats cannot be read from the middle."""

    def __init__(self, paths: Sequence[Path], config: ReadingConfig) -> None:
        super().__init__(paths, (config.text_fields, config.text_unit, config.max_record_mb))
        self._config = config

    def _scan(self) -> Summary:
        summary, spans = Summary(), array("Q")
        with (
            replacing(self._entry.file("spans")) as index,
            replacing(self._entry.file("texts")) as copy,
        ):
            for path in self.paths:
                for text, span in read_texts(path, self._config, summary.skipped):
                    summary.contents.add(content := text.encode(errors="surrogateescape"))
                    summary.text_bytes += len(content)
                    spans.extend(span or (copy.tell(), copy.tell() + copy.write(content)))
                    if len(spans) >= 2 * _SPANS_PER_WRITE:
                        index.write(spans)
                        del spans[:]
                summary.file_ends.append(summary.contents.documents)
            index.write(spans)
            summary.is_copied = copy.tell() > 0
        return summary

    def __getitem__(self, number: int) -> str:
        span = self._entry.read("spans", number * _SPAN.size, _SPAN.size, self.build)
        start, end = _SPAN.unpack(span)
        if self.summary.is_copied:
            # The copy would do, but no resume could go on from a file that has changed.
            self._entry.check_input(bisect_right(self.summary.file_ends, number))
            content = self._entry.read("texts", start, end - start, self.build)
            return content.decode(errors="surrogateescape")
        with self._entry.open_input(0) as read:
            line = read(start, end - start)
        return text_of(parse_line(line), self._config.text_fields)


class TokenIndex(Index):
    """Megatron's own index needs no other. This one records that the pair was checked."""

    def __init__(self, path: Path) -> None:
        super().__init__([path, megatron.data_file(path)], settings=None)

    def _scan(self) -> Summary:
        pair, contents = megatron.Pair.open(self.paths[0]), Contents()
        pair.check()
        for number in range(len(pair)):
            contents.add(pair[number])
        ids = pair.tokens
        id_range = int(ids.min(initial=0)), int(ids.max(initial=0))
        return Summary(contents, id_range=id_range, tokens=len(ids))

    def __getitem__(self, number: int) -> NDArray[Any]:
        with self._entry.open_input(0) as read:
            start, end, kind = megatron.find_document(read, number, self._entry.stamps[1][0])
        with self._entry.open_input(1) as read:
            return np.frombuffer(read(start, end - start), kind)


def indexes_of(paths: Sequence[Path], config: ReadingConfig) -> list[Index]:
    indexes: list[Index] = []
    for kind, group in groupby(paths, key=lambda path: format_of(path.name)):
        files = list(group)
        if kind == "megatron":
            indexes += map(TokenIndex, files)
        else:
            step = _TEXT_FILES_PER_INDEX if kind == "text" else 1
            indexes += (
                TextIndex(files[at : at + step], config) for at in range(0, len(files), step)
            )
    return indexes
