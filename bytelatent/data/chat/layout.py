"""Finds where a template has put each turn's words.

The conversation is rendered a second time, with a numbered placeholder for each text. That gives
the template's own wording between the placeholders, and matching it against the real text shows
where the words are. No message can pass for the template's wording, and the cost is linear.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from bytelatent.data.chat.messages import REASONING_KEYS, Message, with_each_call

PieceKind = Literal["content", "reasoning", "call"]


class Piece(NamedTuple):
    """A text that has a placeholder: of a turn's content or reasoning, or the name in a call."""

    turn: int
    kind: PieceKind
    text: str
    before: str = ""
    """The tags that open the turn's text, if this is its first piece."""
    after: str = ""
    """Those that close it, if this is its last."""


class Place(NamedTuple):
    """Where a piece is in the rendered text."""

    number: int
    turn: int
    start: int
    stop: int


class _Disguised(str):
    """Prints as its placeholders, and answers a template's questions as the real text would."""

    _real: str
    is_json: bool

    @classmethod
    def of(cls, placeholders: str, real: str) -> "_Disguised":
        disguised = cls(placeholders)
        disguised._real = real
        disguised.is_json = getattr(real, "is_json", False)
        return disguised

    def __eq__(self, other: object) -> bool:
        return self._real == getattr(other, "_real", other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._real)

    def __contains__(self, part: Any) -> bool:
        return part in self._real

    def __len__(self) -> int:
        return len(self._real)


class Skeleton:
    """A conversation with placeholders for its words."""

    def __init__(
        self, messages: Sequence[Message], tags: re.Pattern[str], mark: str, with_blanks: bool
    ) -> None:
        """`tags` stay in place, since a template may cut a text at them, as at </think>.

        `mark` is a character that nothing else has. `with_blanks` gives empty turns a placeholder.
        """
        self._tags, self._mark, self._with_blanks = tags, mark, with_blanks
        self._placeholder = re.compile(f"{mark}([0-9]+){mark}")
        self.pieces: list[Piece] = []
        self.messages = [self._disguised(turn, each) for turn, each in enumerate(messages)]

    def placeholder(self, number: int) -> str:
        return f"{self._mark}{number}{self._mark}"

    def with_names(self, rendered: str) -> str:
        """Puts the names of calls back in the place of their placeholders."""

        def name_or_placeholder(found: re.Match[str]) -> str:
            number = int(found[1])
            is_name = number < len(self.pieces) and self.pieces[number].kind == "call"
            return self.pieces[number].text if is_name else found[0]

        return self._placeholder.sub(name_or_placeholder, rendered)

    def find_in(self, text: str, rendered: str) -> "Layout | None":
        """`rendered` is this skeleton's text. None if its wording is not that of the real one."""
        opening, *rest = self._placeholder.split(rendered)
        if not text.startswith(opening):
            return None
        places, position, names = [], len(opening), set()
        for index in range(0, len(rest), 2):
            number, wording = int(rest[index]), rest[index + 1]
            piece, is_last = self.pieces[number], index + 2 == len(rest)
            stop = _end_of(piece.text, wording, text, position, is_last)
            if stop is None:
                return None
            # A call's name comes again above its result, where it is not the assistant's.
            if number not in names:
                places.append(Place(number, piece.turn, position, stop))
            if piece.kind == "call":
                names.add(number)
            position = stop + len(wording)
        return Layout(text, self, places) if position == len(text) else None

    def _disguised(self, turn: int, message: Message) -> Message:
        result = dict(message)
        content = message["content"]
        is_optional = message["role"] == "system" or message.get("tool_calls")
        if content.strip() or (self._with_blanks and not is_optional):
            result["content"] = self._stand_in(turn, "content", content)
        reasoning = message.get("reasoning_content")
        if isinstance(reasoning, str) and reasoning.strip():
            stand_in = self._stand_in(turn, "reasoning", reasoning)
            result |= {key: stand_in for key in REASONING_KEYS if message.get(key) == reasoning}
        return with_each_call(result, "name", partial(self._stand_in, turn, "call"))

    def _stand_in(self, turn: int, kind: PieceKind, text: Any) -> Any:
        if not isinstance(text, str):
            return text
        stretches = list(self._between_tags(text)) or [(0, len(text))]
        parts, position = [], 0
        for start, stop in stretches:
            before = text[:start] if start == stretches[0][0] else ""
            after = text[stop:] if stop == stretches[-1][1] else ""
            parts += [text[position:start], self.placeholder(len(self.pieces))]
            self.pieces.append(Piece(turn, kind, text[start:stop], before, after))
            position = stop
        return _Disguised.of("".join(parts) + text[position:], text)

    def _between_tags(self, text: str) -> Iterator[tuple[int, int]]:
        """The white space beside a tag stays with it."""
        edges = [0, *(edge for tag in self._tags.finditer(text) for edge in tag.span()), len(text)]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            if not text[start:stop].strip():
                continue
            if start > 0:
                start = stop - len(text[start:stop].lstrip())
            if stop < len(text):
                stop = start + len(text[start:stop].rstrip())
            yield start, stop


@dataclass(frozen=True)
class Layout:
    text: str
    skeleton: Skeleton
    places: list[Place]
    """In the order of the text."""

    def lost_pieces(self) -> list[Piece]:
        """Those that the template has left out, or has printed only in part."""
        printed = defaultdict(list)
        for place in self.places:
            printed[place.number].append(self.text[place.start : place.stop])
        return [
            piece
            for number, piece in enumerate(self.skeleton.pieces)
            if piece.text.strip() and not any(is_in(piece.text, each) for each in printed[number])
        ]


def is_in(words: str, text: str) -> bool:
    """Apart from white space, capitals and escapes."""
    if words in text:
        return True
    squashed = _squashed(text)
    return any(_squashed(form) in squashed for form in _printed_forms(words))


def _squashed(text: str) -> str:
    return "".join(text.split()).casefold()


def _printed_forms(words: str) -> Iterator[str]:
    for trimmed in (words, words.strip(), words.lstrip(), words.rstrip()):
        yield trimmed
    for trimmed in (words, words.strip()):
        yield json.dumps(trimmed, ensure_ascii=False)[1:-1]
        yield json.dumps(trimmed)[1:-1]
        yield repr(trimmed)[1:-1]


def _end_of(words: str, wording: str, text: str, start: int, is_last: bool) -> int | None:
    """Where the words that begin at `start` end, and the template's next `wording` begins."""
    if is_last:
        stop = len(text) - len(wording)
        is_whole = stop >= start and text.endswith(wording)
        # More than the words can give would be wording that the skeleton lacks.
        return stop if is_whole and _could_give(words, text[start:stop]) else None
    for form in _printed_forms(words):
        if text.startswith(form, start) and text.startswith(wording, start + len(form)):
            return start + len(form)
    # The template has rewritten the words. The wording shows their end, unless they have it too.
    if wording.casefold() in words.casefold():
        return None
    stop = text.find(wording, start)
    return stop if stop >= 0 and _could_give(words, text[start:stop]) else None


def _could_give(words: str, printed: str) -> bool:
    """Escapes make a text longer, by at most 12 characters for one that is no letter or digit."""
    if len(printed) <= len(words):
        return True
    plain = len(re.sub("[^A-Za-z0-9 ]", "", words))
    return len(printed) <= plain + 12 * (len(words) - plain) + len("...")
