"""Text files."""

from collections.abc import Iterator

from bytelatent.data.config import TextUnit
from bytelatent.data.formats.streams import BadRecord, Record, Stream, decode, lines, too_large


def read_text(stream: Stream, limit: int, unit: TextUnit, field: str) -> Iterator[Record]:
    """A whole file keeps its last line's end. A line or a paragraph does not."""
    first, size = 1, 0
    parts: list[bytes] = []

    def record() -> Record:
        try:
            if size > limit:
                raise too_large(limit, "Split it, as data.text_unit=paragraph does")
            text = decode(b"".join(parts)).replace("\r\n", "\n")
            return Record(first, {field: text if unit == "file" else text.removesuffix("\n")})
        except BadRecord as problem:
            return Record(first, problem)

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
