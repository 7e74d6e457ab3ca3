"""Text files."""

from collections.abc import Iterator
from pathlib import Path

from bytelatent.data.config import TextUnit
from bytelatent.data.formats.streams import BadRecord, Record, Stream, decode, lines, too_large


def read_text(stream: Stream, limit: int, unit: TextUnit, field: str) -> Iterator[Record]:
    """Line ends before and after a document are not part of it."""
    first, size = 1, 0
    parts: list[bytes] = []

    def record() -> Record:
        texts: list[str] = []
        where = first
        try:
            if size > limit:
                raise too_large(limit, "Split it, as data.text_unit=paragraph does")
            for line in parts:
                where = first + len(texts)
                texts.append(decode(line))
            text = "".join(texts).replace("\r\n", "\n")
            if 16 * text.count("\0") > len(text):
                raise BadRecord(
                    "this is not UTF-8 text. Save it as that, or with a byte-order mark."
                )
            return Record(first, {field: text.strip("\n")})
        except BadRecord as problem:
            return Record(where, problem)

    for number, line in lines(stream.file, limit):
        is_a_gap = unit != "file" and line is not None and line.isspace()
        if not is_a_gap:
            first, size = first if size else number, size + (len(line) if line else limit + 1)
            if line and size <= limit:
                parts.append(line)
        if unit == "file" and size > limit:
            break
        if size and (is_a_gap or unit == "line"):
            yield record()
            parts, size = [], 0
    if size or unit == "file":
        yield record()


def read_raw(path: Path, limit: int, field: str) -> Record:
    """Bytes that are not UTF-8 become lone surrogates, which the byte tokenizer turns back."""
    if path.stat().st_size > limit:
        return Record(1, too_large(limit))
    return Record(1, {field: path.read_bytes().decode(errors="surrogateescape")})
