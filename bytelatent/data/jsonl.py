"""JSONL files, indexed once so that any document can be read by its number."""

import codecs
import hashlib
import json
import os
import re
from array import array
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson
from filelock import FileLock
from numpy.typing import NDArray

from bytelatent.core.errors import UserError
from bytelatent.core.files import cache_dir, replacing

TEXT_FIELDS = ("text", "content")
_SURROGATE = re.compile("[\ud800-\udfff]")
_INDEX_VERSION = 1
_SPANS_PER_WRITE = 2**16


class JsonlFile:
    """The index holds the start and end of each document's line, as pairs of uint64."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._stamp = _stamp(path.stat())
        self.size = self._stamp[0]
        key = repr((_INDEX_VERSION, path.resolve(), self._stamp)).encode()
        self._index_path = cache_dir("indexes") / f"{hashlib.sha256(key).hexdigest()[:32]}.spans"

    @property
    def is_indexed(self) -> bool:
        return self._index_path.exists()

    def build_index(self) -> int:
        """Checks every record, so that none fails a run later. Returns how many held no text."""
        with FileLock(self._index_path.with_suffix(".lock")):
            if self.is_indexed:
                return 0
            with self._open(buffering=2**20) as file, replacing(self._index_path) as index:
                return self._scan(file, index)

    def _scan(self, file: BinaryIO, index: BinaryIO) -> int:
        start = len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0
        file.seek(start)
        spans, empty = array("Q"), 0
        for number, line in enumerate(file, 1):
            if not line.isspace():
                try:
                    text = _parse_text(line)
                except ValueError as error:
                    raise UserError(f"{self.path}, line {number}: {error}") from None
                if text:
                    spans.extend((start, start + len(line)))
                else:
                    empty += 1
            start += len(line)
            if len(spans) >= 2 * _SPANS_PER_WRITE:
                index.write(spans)
                del spans[:]
        index.write(spans)
        return empty

    @cached_property
    def _spans(self) -> NDArray[np.uint64]:
        if not self.is_indexed:
            self.build_index()
        if self._index_path.stat().st_size == 0:  # which cannot be mapped
            return np.empty((0, 2), np.uint64)
        return np.asarray(np.memmap(self._index_path, np.uint64, mode="r")).reshape(-1, 2)

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, number: int) -> str:
        start, end = self._spans[number].tolist()
        # Opened for each read, since a corpus may have more files than a process may keep open.
        with self._open(buffering=0) as file:
            if _stamp(os.fstat(file.fileno())) != self._stamp:
                raise UserError(
                    f"{self.path} changed while it was being read. "
                    "Run the command again once nothing is writing to it."
                )
            return _parse_text(os.pread(file.fileno(), end - start, start))

    def _open(self, buffering: int) -> BinaryIO:
        try:
            return open(self.path, "rb", buffering=buffering)
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from None

    def __getstate__(self) -> dict[str, Any]:
        """A worker maps the index itself."""
        return {name: value for name, value in vars(self).items() if name != "_spans"}


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """Every record of a file that needs no index."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    yield _parse_record(line)
            except ValueError as error:
                raise UserError(f"{path}, line {number}: {error}") from None


def _parse_text(line: bytes) -> str:
    record = _parse_record(line)
    for field in TEXT_FIELDS:
        if isinstance(text := record.get(field), str):
            return text
    raise ValueError(
        f"neither 'text' nor 'content' holds a string (the fields are {list(record)[:10]}). "
        "Put each document's text in one of them."
    )


def _parse_record(line: bytes) -> dict[str, Any]:
    """Raises a ValueError that says what is wrong and what to do."""
    try:
        record = orjson.loads(line)
    except orjson.JSONDecodeError:
        record = _parse_leniently(line)
    if not isinstance(record, dict):
        raise ValueError('this is not a JSON object. Put one on each line, as in {"text": "..."}.')
    return record


def _parse_leniently(line: bytes) -> Any:
    """Takes what Python's own writer emits and orjson refuses: NaN and lone surrogates."""
    try:
        if b"\0" in line[:4]:
            raise UnicodeError
        spelled_out = json.dumps(json.loads(line.decode("utf-8-sig")), ensure_ascii=False)
        return json.loads(_SURROGATE.sub("\ufffd", spelled_out))
    except UnicodeError:
        raise ValueError("this is not UTF-8 text. Save the file as uncompressed UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"this is not valid JSON ({error.msg}: column {error.pos + 1}). "
            "Mend or delete the line: each must hold one whole object."
        ) from None
    except RecursionError:
        raise ValueError("the record is nested too deeply. Delete the line.") from None
