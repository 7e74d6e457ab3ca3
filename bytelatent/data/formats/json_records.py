"""JSON lines, and JSON arrays."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import Any

import orjson

from bytelatent.data.formats.streams import (
    BadRecord,
    Record,
    Stream,
    decode,
    lines,
    too_large,
    without_surrogates,
)

_NOT_AN_OBJECT = 'this is not a JSON object. Write each record as in {"text": "..."}.'
_SPACE = re.compile(r"\s*")


def read_json(stream: Stream, limit: int) -> Iterator[Record]:
    is_array = stream.file.peek(1).lstrip().startswith(b"[")
    return _Array(stream.file, limit).records() if is_array else _read_lines(stream, limit)


def _read_lines(stream: Stream, limit: int) -> Iterator[Record]:
    end: int | None = None  # counted here, since asking the file takes a system call
    for number, line in lines(stream.file, limit):
        if line is None:
            end = None
            yield Record(number, too_large(limit))
            continue
        if stream.is_raw:
            end = stream.file.tell() if end is None else end + len(line)
        if not line.isspace():
            try:
                yield Record(number, parse_line(line), (end - len(line), end) if end else None)
            except BadRecord as problem:
                yield Record(number, problem)


def parse_line(line: bytes) -> dict[str, Any]:
    try:
        record = orjson.loads(line)
    except orjson.JSONDecodeError:
        record = _parse_leniently(line)
    if not isinstance(record, dict):
        raise BadRecord(_NOT_AN_OBJECT)
    return record


def _parse_leniently(line: bytes) -> Any:
    """Takes NaN, lone surrogates, and the byte-order marks of files that were joined."""
    text = decode(line).removeprefix("\ufeff")
    try:
        return _mended(json.loads(text))
    except json.JSONDecodeError as error:
        raise BadRecord(
            f"this is not valid JSON ({error.msg}: column {error.pos + 1}). "
            "Mend or delete the line: each must hold one whole object."
        ) from None
    except (RecursionError, ValueError):
        raise BadRecord("it nests too deeply, or has too long a number. Delete it.") from None


def _mended(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mended(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_mended, value))
    return without_surrogates(value) if isinstance(value, str) else value


class _Array:
    """Reads one item at a time. A fault in its syntax hides all later items, so it raises."""

    def __init__(self, file: io.BufferedReader, limit: int) -> None:
        self._file, self._limit = file, limit
        self._decode = codecs.getincrementaldecoder("utf-8")("surrogatepass").decode
        self._text, self._at, self._line = "", 0, 1

    def records(self) -> Iterator[Record]:
        self._expect("[")
        while self._peek() != "]":
            line, item = self._line, self._item()
            yield Record(line, item if isinstance(item, dict) else BadRecord(_NOT_AN_OBJECT))
            if self._peek() != "]":
                self._expect(",")
        self._expect("]")
        self._expect("")

    def _item(self) -> Any:
        while True:
            try:
                item, end = json.JSONDecoder().raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if is_cut and len(self._text) - self._at > self._limit:
                    raise ValueError(f"line {self._line}: {too_large(self._limit)}") from None
                if not (is_cut and self._read_more()):
                    self._move_to(error.pos)
                    raise ValueError(f"line {self._line} is not valid JSON ({error.msg})") from None
            else:
                if end - self._at > self._limit:
                    raise ValueError(f"line {self._line}: {too_large(self._limit)}")
                self._move_to(end)
                return _mended(item)

    def _peek(self) -> str:
        """The next character that is not space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move_to(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _expect(self, character: str) -> None:
        if (found := self._peek()) != character:
            raise ValueError(
                f"line {self._line} has {found or 'no more text'} where the JSON array needs "
                f"{character or 'to have ended'}"
            )
        self._at += len(character)

    def _move_to(self, at: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, at), at

    def _read_more(self) -> bool:
        piece = self._file.read(max(2**20, len(self._text) - self._at))
        self._text, self._at = self._text[self._at :] + self._decode(piece, not piece), 0
        return bool(piece)
