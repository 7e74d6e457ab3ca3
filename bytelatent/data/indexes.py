"""Files, read through once so that any document can be read by its number."""

import os
import struct
from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import xxhash
from numpy.typing import NDArray

from bytelatent.core.errors import UserError
from bytelatent.core.files import read_json, replacing, write_json
from bytelatent.data.cache_entries import CacheEntry, stamp_of
from bytelatent.data.config import ReadingConfig
from bytelatent.data.formats import megatron
from bytelatent.data.formats.json_records import parse_line
from bytelatent.data.formats.reading import Skipped, format_of, read_texts, text_of

# Text, or the tokens of data that is tokenized already.
Document = str | NDArray[Any]

_INDEX_VERSION = 2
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
        return Summary(
            Contents(**saved["contents"]), Skipped(**saved["skipped"]), saved["id_range"]
        )

    def __len__(self) -> int:
        return self.summary.contents.documents

    def __getstate__(self) -> dict[str, Any]:
        """A worker maps the files itself."""
        return {name: value for name, value in vars(self).items() if name != "_mapped"}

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
        with replacing(self._entry.file("spans")) as index, replacing(self._copy) as copy:
            for path in self.paths:
                for text, span in read_texts(path, self._config, summary.skipped):
                    summary.contents.add(content := text.encode(errors="surrogateescape"))
                    spans.extend(span or (copy.tell(), copy.tell() + copy.write(content)))
                    if len(spans) >= 2 * _SPANS_PER_WRITE:
                        index.write(spans)
                        del spans[:]
            index.write(spans)
        return summary

    @property
    def _copy(self) -> Path:
        return self._entry.file("texts")

    @cached_property
    def _files(self) -> tuple[str, str, bool]:
        """The spans, what they lie in, and whether that is the copy."""
        is_copied = self._copy.stat().st_size > 0
        return (
            str(self._entry.file("spans")),
            str(self._copy if is_copied else self.paths[0]),
            is_copied,
        )

    def __getitem__(self, number: int) -> str:
        try:
            spans, path, is_copied = self._files
            start, end = _SPAN.unpack(_read_at(spans, number * _SPAN.size, _SPAN.size)[0])
            content, stamp = _read_at(path, start, end - start)
        except OSError as error:
            name = error.filename or self.paths[0]
            raise UserError(f"Cannot read {name}: {error.strerror}.") from None
        if is_copied:
            return content.decode(errors="surrogateescape")
        if stamp != self._entry.stamps[0]:
            raise UserError(
                f"{path} changed while it was being read. "
                "Run the command again once nothing is writing to it."
            )
        return text_of(parse_line(content), self._config.text_fields)


class TokenIndex(Index):
    """Megatron's own index needs no other. This one records that the pair was checked."""

    def __init__(self, path: Path) -> None:
        super().__init__([path, megatron.data_file(path)], settings=None)

    @cached_property
    def _mapped(self) -> megatron.Pair:
        return megatron.Pair.open(self.paths[0])

    def _scan(self) -> Summary:
        pair, contents = megatron.Pair.open(self.paths[0]), Contents()
        pair.check()
        for number in range(len(pair)):
            contents.add(pair[number])
        ids = pair.tokens
        return Summary(contents, id_range=(int(ids.min(initial=0)), int(ids.max(initial=0))))

    def __getitem__(self, number: int) -> NDArray[Any]:
        return self._mapped[number]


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


def _read_at(path: str, start: int, size: int) -> tuple[bytes, tuple[int, int]]:
    """With the file's stamp. It is neither kept open, since a corpus may have more files than a
    process may hold, nor mapped, which would make the process grow with the corpus."""
    file = os.open(path, os.O_RDONLY)
    try:
        return os.pread(file, size, start), stamp_of(os.fstat(file))
    finally:
        os.close(file)
