"""The text of the tokens generated so far."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from os.path import commonprefix

from bytelatent.data.tokenizers import Tokenizer

# Text on its way: runs of text, each with whether its tokens were accepted.
DraftText = list[tuple[str, bool]]


@dataclass
class Continuation:
    tokenizer: Tokenizer
    prompt: list[int]
    stop: Sequence[str]
    end_ids: Collection[int]
    context_length: int
    limit: int | None = None
    """Most tokens that it may get, an end token included."""
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    """If they were asked for: of each of `tokens`, and then of any end token."""
    has_ended: bool = False
    """By an end token or a stop string."""
    end_token: int | None = None

    def add(self, token: int) -> None:
        if token in self.end_ids:
            self.has_ended, self.end_token = True, token
            return
        self.tokens.append(token)
        if self.stop:
            text = self._decoded()
            self.has_ended = any(stop in text for stop in self.stop)

    @property
    def is_out_of_room(self) -> bool:
        return len(self.prompt) + len(self.tokens) > self.context_length

    @property
    def is_finished(self) -> bool:
        is_at_limit = self.limit is not None and len(self.tokens) >= self.limit
        return self.has_ended or self.is_out_of_room or is_at_limit

    def text(self) -> str:
        text = self._decoded()
        return text[: min((text.index(stop) for stop in self.stop if stop in text), default=None)]

    def settled_text(self) -> str:
        """Without an ending that may yet become a whole character or a stop string."""
        text = self.text().rstrip("\ufffd")
        openings = (stop[:n] for stop in self.stop for n in range(1, len(stop)))
        held = max((len(opening) for opening in openings if text.endswith(opening)), default=0)
        return text[: len(text) - held]

    def draft(self, tokens: Sequence[int], is_accepted: Sequence[bool]) -> DraftText:
        runs = groupby(zip(tokens, is_accepted, strict=True), key=lambda pair: pair[1])
        return [(self.tokenizer.decode([token for token, _ in run]), kept) for kept, run in runs]

    def _decoded(self) -> str:
        # Decoded behind the prompt's end, since SentencePiece drops the space that opens a text.
        lead = self.prompt[-8:]
        text = self.tokenizer.decode(lead + self.tokens)
        return text[len(commonprefix([text, self.tokenizer.decode(lead)])) :]
