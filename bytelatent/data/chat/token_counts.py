"""From places in a text to places among its tokens."""

from collections.abc import Callable
from os.path import commonprefix

_SPACES_TRIED = 3


class TokenCounter:
    """Counts the tokens that a text shares with the encoding of its first characters.

    Encoding the text anew for each place would take quadratic time. So it remembers the last two
    places that are known to lie between tokens, and encodes from the earlier one. The stretch
    between the two takes up whatever a tokenizer does at the start of a text.
    """

    def __init__(self, text: str, tokens: list[int], encode: Callable[[str], list[int]]) -> None:
        self._text, self._tokens, self._encode = text, tokens, encode
        self._context_start = self._boundary = self._tokens_before = 0

    def count(self, place: int) -> tuple[int, bool]:
        """With whether a token begins exactly there. Places must be asked for in order."""
        if place == len(self._text):
            return len(self._tokens), True
        result = self._compare(place)
        boundary, (count, is_exact) = place, result
        for _ in range(_SPACES_TRIED):
            if is_exact or (boundary := self._text.rfind(" ", self._boundary + 1, boundary)) < 0:
                break
            count, is_exact = self._compare(boundary)
        if is_exact and boundary > self._boundary:
            self._context_start, self._boundary = self._boundary, boundary
            self._tokens_before = count
        return result

    def _compare(self, place: int) -> tuple[int, bool]:
        context = self._encode(self._text[self._context_start : self._boundary])
        encoded = self._encode(self._text[self._context_start : place])
        first = self._tokens_before
        if encoded[: len(context)] == context:
            encoded = encoded[len(context) :]
        else:
            first, encoded = 0, self._encode(self._text[:place])
        shared = len(commonprefix([encoded, self._tokens[first : first + len(encoded)]]))
        return first + shared, shared == len(encoded)
