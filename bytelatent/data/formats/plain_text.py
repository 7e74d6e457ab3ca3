"""Text files."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

from bytelatent.data.config import TextUnit
from bytelatent.data.formats.streams import (
    BadRecord,
    Record,
    Stream,
    blocks,
    decode,
    lines,
    too_large,
)

_BLANK_LINES = re.compile(rb"(\n\s*\n)")

# The number of a document's first line, and its bytes. None stands for one that is too large.
Stretch = tuple[int, bytes | None]


def read_text(stream: Stream, limit: int, unit: TextUnit, field: str) -> Iterator[Record]:
    """Line ends before and after a document are not part of it."""
    cut = {"line": _filled_lines, "paragraph": _paragraphs}.get(unit, _whole_file)
    remedy = "Split it" if unit == "line" else "Split it, as a smaller data.text_unit does"
    for number, content in cut(stream.file, limit):
        if content is None:
            yield Record(number, too_large(limit, remedy))
        else:
            yield _as_record(number, content, field)


def _as_record(number: int, content: bytes, field: str) -> Record:
    try:
        text = decode(content)
    except BadRecord as problem:
        return Record(number + content.count(b"\n", 0, problem.offset), problem)
    if 16 * text.count("\0") > len(text):
        cause = "this is not UTF-8 text. Save it as that, or with a byte-order mark."
        return Record(number, BadRecord(cause))
    return Record(number, {field: text.strip("\n")})


def _whole_file(file: io.BufferedReader, limit: int) -> Iterator[Stretch]:
    content = bytearray()
    for _, block in blocks(file, limit):
        if block is None or len(content) + len(block) > limit:
            yield 1, None
            return
        content += block
    # Among other line ends, a lone CR is part of the text, as in the log of a progress bar.
    line_end = b"\r\n" if b"\n" in content else b"\r"
    yield 1, bytes(content).replace(line_end, b"\n")


def _filled_lines(file: io.BufferedReader, limit: int) -> Iterator[Stretch]:
    for number, _, line in lines(file, limit):
        if line is None or not line.isspace():
            yield number, line and line.rstrip(b"\r\n")


def _paragraphs(file: io.BufferedReader, limit: int) -> Iterator[Stretch]:
    """One that is too large is reported at once, since its end may be far away."""
    first, size, parts = 1, 0, list[bytes]()
    for number, part in _runs_of_lines(file, limit):
        if part == b"":
            if 0 < size <= limit:
                yield first, b"\n".join(parts)
            size, parts = 0, []
        elif size <= limit:
            first = first if size else number
            size += limit + 1 if part is None else len(part) + 1
            parts.append(part or b"")
            if size > limit:
                yield first, None


def _runs_of_lines(file: io.BufferedReader, limit: int) -> Iterator[Stretch]:
    """Lines that follow each other, and an empty stretch for each gap and for the end."""
    number = 1
    for _, block in blocks(file, limit):
        if block is None:
            yield number, None
            number += 1
            continue
        block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n").removesuffix(b"\n")
        number -= 1  # The line end in front lets a gap be found at the start of the block.
        for part in _BLANK_LINES.split(b"\n" + block + b"\n"):
            if text := part.strip():
                yield number + part.startswith(b"\n"), part.strip(b"\n")
            elif part:
                yield number, text
            number += part.count(b"\n")
    yield number, b""


def read_raw(path: Path, limit: int, field: str) -> Record:
    """Bytes that are not UTF-8 become lone surrogates, which the byte tokenizer turns back."""
    if path.stat().st_size > limit:
        return Record(1, too_large(limit))
    return Record(1, {field: path.read_bytes().decode(errors="surrogateescape")})
