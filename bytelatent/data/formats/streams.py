"""A file as lines of UTF-8, whatever its compression and its byte order."""

import codecs
import gzip
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

# Levels of lists and objects in a record. Tools' schemas have a dozen, and orjson writes 255.
MAX_NESTING = 200
_BUFFER_BYTES = 2**20
_LINE_END = re.compile(rb"\r\n?|\n")
_SURROGATE = re.compile("[\ud800-\udfff]")

Fields = dict[str, Any]


class BadRecord(ValueError):
    """Says what is wrong with one record, and what to do. The next one can still be read."""

    offset = 0
    """Of the fault within the record's bytes, if that is known."""


class Record(NamedTuple):
    number: int
    """Its line, or its row in a table."""
    fields: Fields | BadRecord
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
            raise ValueError(
                "it is packed with xz, bzip2 or zip (as a spreadsheet's own format is), "
                "and only gzip and zstd are read"
            )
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
        """Fills it, so that a peek sees as far as in a plain file."""
        filled = 0
        while filled < len(buffer):
            self._left = self._left or memoryview(next(self._pieces, b""))
            if not (size := min(len(buffer) - filled, len(self._left))):
                break
            buffer[filled : filled + size], self._left = self._left[:size], self._left[size:]
            filled += size
        return filled


def blocks(file: io.BufferedReader, limit: int) -> Iterator[tuple[int, bytes | None]]:
    """Runs of whole lines, each with its offset. A line ends with LF, CRLF or CR.

    A line that outgrows `limit` while it is being read is given as None, and then passed over.
    """
    offset, unfinished, is_passing_over = 0, bytearray(), False
    while piece := file.read(_BUFFER_BYTES):
        if piece.endswith(b"\r") and file.peek(1).startswith(b"\n"):
            piece += file.read(1)
        if is_passing_over:
            line_end = _LINE_END.search(piece)
            skipped = line_end.end() if line_end else len(piece)
            offset, piece, is_passing_over = offset + skipped, piece[skipped:], not line_end
        if end := max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1:
            yield offset, b"".join((unfinished, memoryview(piece)[:end]))
            offset += len(unfinished) + end
            unfinished.clear()
        unfinished += memoryview(piece)[end:]
        if len(unfinished) > limit:
            yield offset, None
            offset, is_passing_over = offset + len(unfinished), True
            unfinished.clear()
    if unfinished:
        yield offset, bytes(unfinished)


def split_lines(block: bytes) -> Iterable[bytes]:
    """With their ends. Looking for LF alone is several times as fast."""
    return block.splitlines(keepends=True) if b"\r" in block else io.BytesIO(block)


def lines(file: io.BufferedReader, limit: int) -> Iterator[tuple[int, int, bytes | None]]:
    """Each with its number from 1 and its offset. One of more than `limit` bytes is None."""
    number = 1
    for offset, block in blocks(file, limit):
        if block is None:
            yield number, offset, None
            number += 1
            continue
        for line in split_lines(block):
            yield number, offset, line if len(line) <= limit else None
            number, offset = number + 1, offset + len(line)


def too_deep() -> BadRecord:
    return BadRecord(
        f"the record nests more than {MAX_NESTING} levels deep. Store that part as a string."
    )


def too_large(limit: int, remedy: str = "Split it") -> BadRecord:
    return BadRecord(
        f"the record is larger than {limit / 1e6:g} MB. {remedy}, or raise data.max_record_mb."
    )


def decode(content: bytes) -> str:
    try:
        return without_surrogates(content.decode(errors="surrogatepass"))
    except UnicodeDecodeError as error:
        problem = BadRecord("this is not UTF-8 text. Save the file as UTF-8.")
        problem.offset = error.start
        raise problem from None


def without_surrogates(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
