"""A decoder with its tokenizer: text in, scores or text out."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from bytelatent.core.built_ins import DECODINGS
from bytelatent.core.errors import UserError
from bytelatent.data.chat import ChatRenderer, Message
from bytelatent.data.tokenizers import Tokenizer
from bytelatent.generation.config import CANNOT_SCORE, Sampling
from bytelatent.generation.continuation import Continuation, DraftText
from bytelatent.generation.prefix_tree import PrefixMemory
from bytelatent.generation.rows import DecodingOptions
from bytelatent.generation.scoring import Request, Score, score
from bytelatent.models.decoder import Decoder

logger = logging.getLogger(__name__)

# Text to continue, or a conversation to answer.
Prompt = str | bytes | Sequence[Message]
OnDraft = Callable[[DraftText], None] | None


@dataclass(frozen=True)
class TextModel:
    decoder: Decoder
    tokenizer: Tokenizer
    add_bos: bool
    start_id: int
    """Stands in for an empty context."""
    max_tokens: int
    """In a batch or its cache, prompts and continuations together."""
    reading: Mapping[str, Any] = field(default_factory=dict)
    """The keys of `data` that decided how its training examples became tokens."""
    _memories: list[PrefixMemory] = field(default_factory=list, repr=False, compare=False)

    def encode_context(self, prompt: Prompt) -> list[int]:
        """Never empty."""
        if isinstance(prompt, bytes):
            prompt = prompt.decode(errors="surrogateescape")
        # Those that are left stand for bytes that are not UTF-8.
        refused = (
            "[\ud800-\udc7f\udd00-\udfff]" if self.tokenizer.name == "bytes" else "[\ud800-\udfff]"
        )
        if re.search(refused, prompt if isinstance(prompt, str) else ""):
            raise UserError("The prompt is not valid Unicode. Give it as UTF-8.")
        if not isinstance(prompt, str):
            thinking = self.reading.get("enable_thinking")
            return ChatRenderer(self.tokenizer, prompt, None, thinking).prompt_tokens() or [
                self.start_id
            ]
        return self.tokenizer.encode_document(prompt, self.add_bos, False) or [self.start_id]

    def room_for_prompt(self, sampling: Sampling) -> int:
        return self._room_beside(sampling.max_new_tokens)

    def _room_beside(self, new_tokens: int) -> int:
        """As in lm-eval, a prompt makes room for its continuation; but never more than half."""
        longest = self.decoder.config.context_length
        return max(longest - new_tokens, (longest + 1) // 2)

    def score(self, requests: Sequence[Request]) -> list[Score]:
        self.check_can_score()
        return score(self.decoder, requests, self.max_tokens)

    def generate(
        self, prompts: Sequence[Prompt], sampling: Sampling, seeds: Sequence[int]
    ) -> list[str]:
        encoded = [self.encode_context(prompt) for prompt in prompts]
        return [row.text() for row in self.go_on(encoded, sampling, seeds)]

    def go_on(
        self,
        prompts: Sequence[list[int]],
        sampling: Sampling,
        seeds: Sequence[int],
        limits: Sequence[int] | None = None,
        with_log_probs: bool = False,
    ) -> list[Continuation]:
        """`limits` gives each row its own most new tokens, up to `sampling.max_new_tokens`."""
        if with_log_probs:
            self.check_can_score()
        rows = self._open(prompts, sampling, limits)
        going = [number for number, row in enumerate(rows) if not row.is_finished]
        memory = self._memories[-1] if self._memories else None
        for _ in self._steps(
            [rows[number] for number in going],
            sampling,
            [seeds[number] for number in going],
            memory=memory,
            with_log_probs=with_log_probs,
        ):
            pass
        return rows

    def new_memory(self) -> PrefixMemory:
        """It takes half of `max_tokens`, and leaves the rest to the rows that are running."""
        return PrefixMemory(self.max_tokens // 2)

    @contextmanager
    def remembering(self) -> Iterator[None]:
        """Within it, a prompt that goes on from a text of the last `go_on` does not compute that
        text again. The weights must not change meanwhile."""
        self._memories.append(self.new_memory())
        try:
            yield
        finally:
            self._memories.pop()

    def stream(
        self,
        prompt: Prompt,
        sampling: Sampling,
        seed: int,
        on_draft: OnDraft = None,
        memory: PrefixMemory | None = None,
    ) -> Iterator[str]:
        """Pieces that add up to what `generate` returns."""
        [row], sent = self._open([self.encode_context(prompt)], sampling), 0
        for _ in self._steps([row], sampling, [seed], on_draft, memory):
            if piece := row.settled_text()[sent:]:
                sent += len(piece)
                yield piece
        if piece := row.text()[sent:]:
            yield piece

    def check_can_score(self, opening: str = "") -> None:
        self.decoder.config.check_has_logits()
        if not self.decoder.config.network.gives_likelihoods:
            raise UserError(opening + CANNOT_SCORE)

    def _open(
        self, encoded: Sequence[list[int]], sampling: Sampling, limits: Sequence[int] | None = None
    ) -> list[Continuation]:
        self.decoder.config.check_has_logits()
        sampling.check_for(self.decoder.config)
        longest, most = self.decoder.config.context_length, sampling.max_new_tokens
        limits = [most] * len(encoded) if limits is None else [min(n, most) for n in limits]
        rooms = [self._room_beside(limit) for limit in limits]
        cut = [room for tokens, room in zip(encoded, rooms, strict=True) if len(tokens) > room]
        if cut:
            logger.warning("Cutting %d prompt(s) to their last %d tokens.", len(cut), min(cut))
        end_ids = {*self.tokenizer.end_ids, *map(self._id_of, sampling.end_tokens)}
        return [
            Continuation(self.tokenizer, tokens[-room:], sampling.stop, end_ids, longest, limit)
            for tokens, room, limit in zip(encoded, rooms, limits, strict=True)
        ]

    def _id_of(self, token: int | str) -> int:
        ids = [token] if isinstance(token, int) else self.tokenizer.encode_with_specials(token)
        if len(ids) != 1 or ids[0] >= self.tokenizer.vocab_size:
            raise UserError(
                f"end_tokens: {token!r} is not one of the tokenizer's tokens. "
                "To end at some text, give it in stop."
            )
        return ids[0]

    def _steps(
        self,
        rows: Sequence[Continuation],
        sampling: Sampling,
        seeds: Sequence[int],
        on_draft: OnDraft = None,
        memory: PrefixMemory | None = None,
        with_log_probs: bool = False,
    ) -> Iterator[None]:
        prompts, vocab_size = [row.prompt for row in rows], self.tokenizer.vocab_size
        most = min(sampling.max_new_tokens, self.decoder.config.context_length)  # sizes the cache
        bounded = sampling.model_copy(update={"max_new_tokens": most})

        def watch(row: int, tokens: list[int], is_accepted: list[bool]) -> None:
            if on_draft:
                on_draft(rows[row].draft(tokens, is_accepted))

        def is_finished(row: int) -> bool:
            return rows[row].is_finished

        def note_log_prob(row: int, log_prob: float) -> None:
            rows[row].log_probs.append(log_prob)

        limits = [row.limit or most for row in rows]
        on_log_prob = note_log_prob if with_log_probs else None
        options = DecodingOptions(self.max_tokens, limits, memory, on_log_prob)
        decode = DECODINGS.find_built_in(self.decoder.config.decoding)
        watcher = watch if on_draft else None
        steps = decode(
            self.decoder, prompts, bounded, seeds, is_finished, vocab_size, watcher, options
        )
        for step in steps:
            for number, token in step.items():
                rows[number].add(token)
            yield
        if cut := sum(r.is_out_of_room and len(r.tokens) != r.limit for r in rows):
            logger.warning(
                "%d continuation(s) ended where the model's context of %d tokens does.",
                *(cut, self.decoder.config.context_length),
            )
