"""JSON files: a record on each line, or else as `json_values` reads them."""

import json
import re
from collections.abc import Iterator

import orjson

from bytelatent.data.formats.json_values import NOT_AN_OBJECT, JsonValues, checked, mended
from bytelatent.data.formats.streams import (
    BadRecord,
    Fields,
    Record,
    Stream,
    decode,
    lines,
    too_deep,
    too_large,
)

_FIRST_TWO_LINES = re.compile(rb"(\{[^\r\n]*+)\s++([^\r\n]++)")


def read_json(stream: Stream, limit: int) -> Iterator[Record]:
    opening = stream.file.peek(1).lstrip()
    if opening.startswith(b"["):
        return JsonValues(stream.file, limit).items_of_array()
    if _spans_lines(opening):
        return JsonValues(stream.file, limit).one_after_another()
    return _read_lines(stream, limit)


def _spans_lines(opening: bytes) -> bool:
    """Whether the first object goes on in the next line, and is not a line that was cut short."""
    if not (match := _FIRST_TWO_LINES.match(opening)):
        return False
    first, second = match[1].rstrip(), match[2].rstrip()
    is_second_a_record = second.startswith(b"{") and second.endswith(b"}")
    if is_second_a_record and not first.endswith((b"[", b":")):
        return False
    try:
        json.loads(text := first.decode(errors="replace"))
    except (ValueError, RecursionError) as error:
        return isinstance(error, json.JSONDecodeError) and error.pos == len(text)
    return False


def _read_lines(stream: Stream, limit: int) -> Iterator[Record]:
    base = stream.file.tell() if stream.is_raw else 0
    for number, offset, line in lines(stream.file, limit):
        if line is None:
            yield Record(number, too_large(limit))
        elif not line.isspace():
            span = (base + offset, base + offset + len(line)) if stream.is_raw else None
            try:
                yield Record(number, checked(parse_line(line)), span)
            except BadRecord as problem:
                yield Record(number, problem)


def parse_line(line: bytes) -> Fields:
    try:
        record = orjson.loads(line)
    except orjson.JSONDecodeError:
        return _parse_leniently(line)
    if not isinstance(record, dict):
        raise BadRecord(NOT_AN_OBJECT)
    return record


def _parse_leniently(line: bytes) -> Fields:
    """Takes NaN, lone surrogates, and the byte-order marks of files that were joined."""
    text = decode(line).removeprefix("\ufeff").rstrip("\r\n")
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"this is not valid JSON ({error.msg}: column {error.pos + 1})"
        if error.pos == len(text):
            cause = "the line ends before its JSON object does"
        raise BadRecord(
            f"{cause}. Mend or delete the line: each must hold one whole object."
        ) from None
    except RecursionError:
        raise too_deep() from None
    except ValueError:
        raise BadRecord("it has a number of thousands of digits. Put quotes around it.") from None
    return mended(checked(record))
