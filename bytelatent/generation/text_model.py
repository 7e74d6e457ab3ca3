"""A decoder with its tokenizer: text in, scores or text out."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from os.path import commonprefix

from bytelatent.data.tokenizers import Tokenizer
from bytelatent.generation.batching import batches_by_length
from bytelatent.generation.decoding import decode
from bytelatent.generation.sampling import Sampling
from bytelatent.generation.scoring import Request, Score, score
from bytelatent.models.decoder import Decoder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextModel:
    decoder: Decoder
    tokenizer: Tokenizer
    add_bos: bool
    """As in training."""
    max_tokens: int
    """In a batch, prompts and continuations together."""

    def encode_context(self, text: str) -> list[int]:
        """Never empty. Without a BOS, what precedes a text in training is another's EOS."""
        tokens = self.tokenizer.encode_document(text, self.add_bos, add_eos=False)
        return tokens or [self.tokenizer.eos_id]

    def score(self, requests: Sequence[Request]) -> list[Score]:
        return score(self.decoder, requests, self.max_tokens)

    def generate(
        self, prompts: Sequence[str], sampling: Sampling, seeds: Sequence[int]
    ) -> list[str]:
        longest = self.decoder.config.context_length
        # As in lm-eval, a prompt makes room for its continuation; but it keeps half the context.
        room = max(longest - sampling.max_new_tokens, (longest + 1) // 2)
        encoded = [self.encode_context(prompt) for prompt in prompts]
        if overlong := sum(len(tokens) > room for tokens in encoded):
            logger.warning("Cutting %d prompt(s) to their last %d tokens.", overlong, room)
        results = [
            _Continuation(self.tokenizer, tokens[-room:], sampling.stop, longest)
            for tokens in encoded
        ]
        lengths = [len(result.prompt) + sampling.max_new_tokens for result in results]
        for batch in batches_by_length(lengths, self.max_tokens):
            self._continue([results[i] for i in batch], sampling, [seeds[i] for i in batch])
        return [result.text() for result in results]

    def _continue(
        self, rows: Sequence["_Continuation"], sampling: Sampling, seeds: Sequence[int]
    ) -> None:
        prompts, vocab_size = [row.prompt for row in rows], self.tokenizer.vocab_size
        for step in decode(
            self.decoder, prompts, sampling, seeds, lambda i: rows[i].is_finished(), vocab_size
        ):
            for number, token in step.items():
                rows[number].tokens.append(token)


@dataclass
class _Continuation:
    tokenizer: Tokenizer
    prompt: list[int]
    stop: Sequence[str]
    context_length: int
    tokens: list[int] = field(default_factory=list)

    def is_finished(self) -> bool:
        if self.tokens[-1] == self.tokenizer.eos_id:
            return True
        if len(self.prompt) + len(self.tokens) > self.context_length:
            return True
        return bool(self.stop) and len(self.text()) < len(self._decoded())

    def text(self) -> str:
        text = self._decoded()
        return text[: min((text.index(stop) for stop in self.stop if stop in text), default=None)]

    def _decoded(self) -> str:
        # Decoded behind the prompt's end, since SentencePiece drops the space that opens a text.
        lead = self.prompt[-8:]
        text = self.tokenizer.decode(lead + self.tokens)
        return text[len(commonprefix([text, self.tokenizer.decode(lead)])) :]
