"""JSON whose records may span lines: an array, or objects one after another."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from bytelatent.data.formats.streams import (
    MAX_NESTING,
    BadRecord,
    Fields,
    Record,
    too_deep,
    too_large,
    without_surrogates,
)

NOT_AN_OBJECT = 'this is not a JSON object. Write each record as in {"text": "..."}.'
_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte-order marks.
_PIECE_BYTES, _SCANNED_BYTES = 2**20, 2**16
_CONTAINERS = (dict, list)
# Byte -> how it changes the depth.
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


def checked(value: Any) -> Fields:
    """Refuses what is not an object, and what nests too deeply for code that recurses."""
    if not isinstance(value, dict):
        raise BadRecord(NOT_AN_OBJECT)
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if type(inner) in _CONTAINERS
        ]
        if not level:
            return value
    raise too_deep()


def mended(value: Any) -> Any:
    if isinstance(value, dict):
        return {without_surrogates(key): mended(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(mended, value))
    return without_surrogates(value) if isinstance(value, str) else value


class JsonValues:
    """Reads one record at a time. A fault in its syntax hides all later ones, so it raises."""

    def __init__(self, file: io.BufferedReader, limit: int) -> None:
        self._file, self._limit = file, limit
        utf8 = codecs.getincrementaldecoder("utf-8")("surrogatepass")
        self._decode = io.IncrementalNewlineDecoder(utf8, translate=True).decode
        self._text, self._at, self._line = "", 0, 1

    def items_of_array(self) -> Iterator[Record]:
        self._expect("[")
        while self._peek() != "]":
            yield self._record()
            if self._peek() != "]":
                self._expect(",")
        self._expect("]")
        self._expect("")

    def one_after_another(self) -> Iterator[Record]:
        while self._peek():
            yield self._record()

    def _record(self) -> Record:
        line, value = self._line, self._value()
        try:
            return Record(line, mended(checked(value)))
        except BadRecord as problem:
            return Record(line, problem)

    def _value(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
            except RecursionError:
                raise ValueError(f"line {self._line}: {too_deep()}") from None
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if not (is_cut and self._read_rest_of_value()):
                    self._move_to(error.pos)
                    raise ValueError(f"line {self._line} is not valid JSON ({error.msg})") from None
            else:
                if end - self._at > self._limit:
                    raise ValueError(f"line {self._line}: {too_large(self._limit)}")
                self._move_to(end)
                return value

    def _read_rest_of_value(self) -> bool:
        """Returns whether there was more to read.

        A long value is measured before it is parsed, which takes up to 25 times its size.
        """
        if len(self._text) - self._at < _PIECE_BYTES:
            return self._read_more()
        start = self._text[self._at :].encode(errors="surrogatepass")
        brackets, size, pieces = _Brackets(), len(start), list[bytes]()
        is_closed = brackets.close_in(start)
        while not (is_closed and pieces):
            if size > self._limit and not is_closed:
                raise ValueError(f"line {self._line}: {too_large(self._limit)}")
            pieces.append(piece := self._file.read(_PIECE_BYTES))
            is_closed = is_closed or not piece or brackets.close_in(piece)
            size += len(piece)
        return self._append(b"".join(pieces))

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
        return self._append(self._file.read(_PIECE_BYTES))

    def _append(self, piece: bytes) -> bool:
        try:
            text = self._decode(piece, not piece)
        except UnicodeDecodeError as error:
            self._move_to(len(self._text))
            line = self._line + piece.count(b"\n", 0, error.start)
            raise ValueError(f"line {line} is not UTF-8 text. Save the file as UTF-8") from None
        if piece:
            self._text, self._at = self._text[self._at :] + text, 0
        return bool(piece)


class _Brackets:
    """Finds where a JSON value ends, without building it."""

    def __init__(self) -> None:
        self._depth, self._is_in_string, self._backslash = 0, False, b""

    def close_in(self, piece: bytes) -> bool:
        """Whether the value ends within this, its next piece."""
        starts = range(0, len(piece), _SCANNED_BYTES)
        return any(self._scan(piece[start : start + _SCANNED_BYTES]) for start in starts)

    def _scan(self, piece: bytes) -> bool:
        plain = (self._backslash + piece).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._backslash = b"\\" if plain.endswith(b"\\") else b""
        codes = np.frombuffer(plain, np.uint8)
        is_quoted = np.logical_xor.accumulate(codes == ord('"')) ^ self._is_in_string
        depths = self._depth + np.cumsum(_STEPS[codes] * ~is_quoted, dtype=np.int32)
        self._depth, self._is_in_string = int(depths[-1]), bool(is_quoted[-1])
        return bool(((depths <= 0) & ~is_quoted).any())
