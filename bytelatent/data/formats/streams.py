"""A file as lines of UTF-8, whatever its compression and its byte order."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

_BUFFER_BYTES = 2**20
_SURROGATE = re.compile("[\ud800-\udfff]")


class BadRecord(ValueError):
    """Says what is wrong with one record, and what to do. The next one can still be read."""


class Record(NamedTuple):
    number: int
    """Its line, or its row in a table."""
    fields: dict[str, Any] | BadRecord
    span: tuple[int, int] | None = None
    """Its bytes in the file, if it can be read again from there."""


class Stream(NamedTuple):
    file: io.BufferedReader
    is_raw: bool
    """Whether its offsets are the file's."""


@contextmanager
def open_stream(path: Path) -> Iterator[Stream]:
    """Goes by the first bytes, not by the name."""
    with ExitStack() as opened:
        file = raw = opened.enter_context(path.open("rb", _BUFFER_BYTES))
        assert isinstance(file, io.BufferedReader)
        if file.peek(2).startswith(b"\x1f\x8b"):
            file = _Pieces.buffered(iter(opened.enter_context(gzip.open(raw)).read1, b""))
        elif file.peek(4).startswith(b"\x28\xb5\x2f\xfd"):
            file = _Pieces.buffered(_unzstd(file))
        elif file.peek(6).startswith((b"\xfd7zXZ", b"BZh91AY", b"PK\x03\x04")):
            raise ValueError("it is packed with xz, bzip2 or zip, and only gzip and zstd are read")
        if encoding := _wide_encoding(file.peek(4)[:4]):
            pieces = codecs.iterdecode(iter(file.read1, b""), encoding, errors="replace")
            file = _Pieces.buffered(piece.encode() for piece in pieces)
        if file.peek(3).startswith(codecs.BOM_UTF8):
            file.read(3)
        yield Stream(file, file is raw)


def _wide_encoding(start: bytes) -> str | None:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    zeros = "".join("0" if byte == 0 else "x" for byte in start)
    return {"x0x0": "utf-16-le", "0x0x": "utf-16-be", "x000": "utf-32-le", "000x": "utf-32-be"}.get(
        zeros
    )


def _unzstd(file: io.BufferedReader) -> Iterator[bytes]:
    """Frame by frame, since the library's own reader takes a cut file for a whole one."""
    import zstandard

    decompressor, frame = zstandard.ZstdDecompressor(max_window_size=2**31), None
    # In small bites, which bounds what one of them can expand to.
    while bite := file.read(4096):
        while bite:
            frame = frame or decompressor.decompressobj()
            try:
                yield frame.decompress(bite)
            except zstandard.ZstdError as error:
                raise OSError(str(error)) from None
            bite, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise EOFError("the compressed data ends early")


class _Pieces(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._left = filter(None, pieces), memoryview(b"")

    @classmethod
    def buffered(cls, pieces: Iterator[bytes]) -> io.BufferedReader:
        return io.BufferedReader(cls(pieces), _BUFFER_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size


def lines(file: io.BufferedReader, limit: int) -> Iterator[tuple[int, bytes | None]]:
    """Numbered from 1. One of more than `limit` bytes is passed over, and given as None."""
    for number in count(1):
        if not (line := file.readline(limit + 1)):
            return
        if len(line) <= limit:
            yield number, line
            continue
        yield number, None
        while line and not line.endswith(b"\n"):
            line = file.readline(_BUFFER_BYTES)


def too_large(limit: int, remedy: str = "Split it") -> BadRecord:
    return BadRecord(
        f"the record is larger than {limit / 1e6:g} MB. {remedy}, or raise data.max_record_mb."
    )


def decode(content: bytes) -> str:
    try:
        return without_surrogates(content.decode(errors="surrogatepass"))
    except UnicodeError:
        raise BadRecord("this is not UTF-8 text. Save the file as UTF-8.") from None


def without_surrogates(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
