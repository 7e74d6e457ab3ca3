"""Decides which characters of a rendered conversation an assistant's turn is taught to say."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

from bytelatent.data.chat.layout import Layout, Place, is_in
from bytelatent.data.chat.messages import Message, functions_called, parsed
from bytelatent.data.chat.template import ChatTemplate, Refusal

# Messages, and whether to add the generation prompt -> their text.
Render = Callable[[Sequence[Message], bool], str]

_SPACE = re.compile(r"\s*")
_WORD_OR_TAG = re.compile(r"\s*+(<[^<>\s]*>|\w+|\S)")
_EXCERPT_TURNS = 4


class Span(NamedTuple):
    start: int
    stop: int
    floor: int
    """Where the words before it end."""


class Markers(NamedTuple):
    specials: re.Pattern[str]
    """Finds the spelling of any special token."""
    ends: re.Pattern[str]
    """Finds that of one which ends a generated text."""


class SpanFinder:
    """A reply runs from the end of the generation prompt to its terminator.

    It always lies between the words of the turns around it. What the template prints at its two
    edges is learned from an excerpt of a few turns, so the cost of a turn does not grow with the
    conversation.
    """

    def __init__(
        self, layout: Layout, template: ChatTemplate, render: Render, markers: Markers
    ) -> None:
        self._text, self._places, self._skeleton = layout.text, layout.places, layout.skeleton
        self._template, self._render, self._markers = template, render, markers
        self._messages = layout.skeleton.messages
        self._indexes: dict[int, list[int]] = defaultdict(list)
        for index, place in enumerate(self._places):
            self._indexes[place.turn].append(index)
        self._printed_turns = sorted(self._indexes)
        self._user_turns = [n for n, each in enumerate(self._messages) if each["role"] == "user"]

    def spans(self, turn: int) -> Iterator[Span]:
        """One, unless the template prints a tool's result between a turn's call and its text."""
        first = self._first_index(turn)
        after = self._end_of_run(first, turn)
        own = self._places[first:after]
        anchor = self._places[first - 1] if first else None
        if self._messages[turn].get("tool_calls"):
            self._check_prints_calls(turn, own)
        elif not own:
            raise self._template.refusal("leaves out the assistant's turns")
        ceiling = self._start_of(after)
        start = min(self._start(turn, anchor, own), ceiling)
        stop = self._stop(turn, own[-1] if own else anchor, start, ceiling)
        stop = max(start, min(stop, ceiling))
        if not (self._has_arguments(turn, self._text[start:stop]) or self.loses_calls(turn)):
            raise self._template.refusal("does not show where a tool call ends")
        yield Span(start, stop, anchor.stop if anchor else 0)
        for index in self._indexes.get(turn, ()):
            if index >= after:
                place, ceiling = self._places[index], self._start_of(index + 1)
                stop = self._with_terminator(place.stop, ceiling, self._markers.ends)
                yield Span(place.start, stop, self._places[index - 1].stop)

    def loses_calls(self, turn: int) -> bool:
        """Whether the template has left out some of the arguments of this turn's calls."""
        first = self._first_index(turn)
        floor = self._places[first - 1].stop if first else 0
        printed = self._text[floor : self._start_of(self._end_of_run(first, turn))]
        return not self._has_arguments(turn, printed)

    def _has_arguments(self, turn: int, printed: str) -> bool:
        arguments = [each.get("arguments") for each in functions_called(self._messages[turn])]
        return all(
            (isinstance(each, str) and is_in(each, printed))
            or all(is_in(word, printed) for word in _strings_in(parsed(each)))
            for each in arguments
        )

    def _first_index(self, turn: int) -> int:
        """Of the turn's first place. If it has none, of the one that follows it."""
        if turn in self._indexes:
            return self._indexes[turn][0]
        earlier = bisect_left(self._printed_turns, turn)
        index = self._indexes[self._printed_turns[earlier - 1]][-1] + 1 if earlier else 0
        while index < len(self._places) and self._places[index].turn < turn:
            index += 1
        return index

    def _end_of_run(self, index: int, turn: int) -> int:
        while index < len(self._places) and self._places[index].turn == turn:
            index += 1
        return index

    def _start_of(self, index: int) -> int:
        return self._places[index].start if index < len(self._places) else len(self._text)

    def _start(self, turn: int, anchor: Place | None, own: Sequence[Place]) -> int:
        """`anchor` is the last place before the turn."""
        floor = anchor.stop if anchor else 0
        words = own[0].start if own else len(self._text)
        earlier = self._excerpt_before(turn)
        prompt = self._printed_after(anchor, earlier, opens_turn=True)
        if prompt is not None and self._text.startswith(prompt, floor):
            return min(floor + len(prompt), words)
        # The template opens a finished turn otherwise than one that is to be generated.
        if prompt is not None and self._messages[turn].get("tool_calls"):
            return min(self._end_of_like_words(prompt, floor), words)
        piece = self._skeleton.pieces[own[0].number] if own else None
        if piece is None or piece.kind == "call":
            raise self._template.refusal("does not show where a tool call begins")
        opening = self._opening_of_plain_reply(turn, anchor, earlier)
        has_reasoning = piece.kind == "reasoning" or piece.before
        if opening is not None and (has_reasoning or self._text.startswith(opening, floor)):
            return min(floor + self._matching(opening, floor), words)
        return words - len(piece.before) * self._text.endswith(piece.before, floor, words)

    def _opening_of_plain_reply(
        self, turn: int, anchor: Place | None, earlier: list[Message]
    ) -> str | None:
        """What would stand between the anchor and this turn, if it were no more than a word."""
        word = self._skeleton.placeholder(len(self._skeleton.pieces))
        following = [each for each in self._messages[turn + 1 : turn + 2] if each["role"] == "user"]
        excerpt = [*earlier, {"role": "assistant", "content": word}, *following]
        printed = self._printed_after(anchor, excerpt, opens_turn=False) or ""
        opening, found, _ = printed.partition(word)
        return opening if found else None

    def _stop(self, turn: int, anchor: Place | None, start: int, ceiling: int) -> int:
        """`anchor` is the last place before the turn's end."""
        specials, ends = self._markers
        floor = anchor.stop if anchor else 0
        ends_in_text = anchor is not None and anchor.turn == turn and self._is_last_text(anchor)
        stop = floor
        if anchor is not None and ends_in_text:
            stop += self._matching(self._skeleton.pieces[anchor.number].after, floor)
            if (ended := self._with_terminator(stop, ceiling, ends)) > stop:
                return ended
        excerpt = [*self._excerpt_before(turn), self._messages[turn]]
        closing = (self._printed_after(anchor, excerpt, opens_turn=False) or "").rstrip()
        matched = floor + self._matching(closing, floor)
        if ends_in_text:
            # There may be a closing tag before the terminator, as in </answer><|eos|>.
            nearest = self._with_terminator(stop, ceiling, specials)
            end = ends.search(self._text, stop, matched)
            if end and (nearest == stop or not self._text[nearest].isspace()):
                return end.end()
            return nearest
        if closing and matched == floor + len(closing):
            if ends.search(self._text, max(start, floor), matched):
                return matched
            return self._with_terminator(matched, ceiling, ends)
        if end := ends.search(self._text, max(start, floor), ceiling):
            return end.end()
        if matched <= start:
            raise self._template.refusal("does not show where a tool call ends")
        return matched

    def _is_last_text(self, place: Place) -> bool:
        """Whether the turn ends with this piece, and not with a call that comes after it."""
        if not self._messages[place.turn].get("tool_calls"):
            return True
        pieces = self._skeleton.pieces
        places = (self._places[index] for index in self._indexes[place.turn])
        follows_a_call = any(
            pieces[each.number].kind == "call" and each.start < place.start for each in places
        )
        return follows_a_call and pieces[place.number].kind != "call"

    def _with_terminator(self, stop: int, ceiling: int, terminators: re.Pattern[str]) -> int:
        """Moves past one of these if it comes next, after any white space."""
        space = _SPACE.match(self._text, stop)
        found = terminators.match(self._text, space.end() if space else stop, ceiling)
        return found.end() if found else stop

    def _check_prints_calls(self, turn: int, own: Sequence[Place]) -> None:
        if any(self._skeleton.pieces[place.number].kind == "call" for place in own):
            return
        earlier, message = self._excerpt_before(turn), self._messages[turn]
        without = {key: value for key, value in message.items() if key != "tool_calls"}
        texts = {self._render([*earlier, each], False).rstrip() for each in (message, without)}
        if len(texts) == 1:
            raise self._template.refusal("has no form for tool calls")

    def _excerpt_before(self, turn: int) -> list[Message]:
        """The system text and the turns since the user last spoke, of which only the last few."""
        messages = self._messages
        asked = bisect_left(self._user_turns, turn)
        question = self._user_turns[asked - 1] if asked else 0
        kept = max(question + 1, turn - _EXCERPT_TURNS)
        # A tool's result cannot stand without its call.
        while kept > question + 1 and messages[kept]["role"] != "assistant":
            kept -= 1
        system = messages[:1] if question and messages[0]["role"] == "system" else []
        return [*system, *messages[question : min(question + 1, turn)], *messages[kept:turn]]

    def _printed_after(
        self, anchor: Place | None, excerpt: Sequence[Message], opens_turn: bool
    ) -> str | None:
        """What the template prints after the anchor's words, if the conversation is the excerpt."""
        try:
            text = self._render(excerpt, opens_turn) if excerpt else None
        except Refusal:  # It may insist on turns that the excerpt lacks.
            return None
        if text is None or anchor is None:
            return text
        # A template may print a call's name again, and the call's place is that of the first.
        is_name = self._skeleton.pieces[anchor.number].kind == "call"
        cut = text.partition if is_name else text.rpartition
        _, found, after = cut(self._skeleton.placeholder(anchor.number))
        return self._skeleton.with_names(after) if found else None

    def _matching(self, expected: str, position: int) -> int:
        """How many characters of the text from there on are as expected."""
        return len(commonprefix([expected, self._text[position : position + len(expected)]]))

    def _end_of_like_words(self, expected: str, position: int) -> int:
        """The same by whole words and tags, and whatever the white space between them."""
        done = 0
        for wanted in _WORD_OR_TAG.finditer(expected):
            found = _WORD_OR_TAG.match(self._text, position)
            if found is None or found[1] != wanted[1]:
                break
            position, done = found.end(), wanted.end()
        rest = expected[done:]
        space = rest[: len(rest) - len(rest.lstrip())]
        return position + self._matching(space, position)


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(inner)
