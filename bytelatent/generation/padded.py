"""Batches whose rows all start together, for networks whose caches cannot take a row later."""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from bytelatent.core.transfers import to_device
from bytelatent.generation.batching import batches_by_length
from bytelatent.generation.config import Sampling
from bytelatent.generation.rows import DecodingOptions, Row, Watch
from bytelatent.models.caches.cache import BatchCache
from bytelatent.models.decoder import Decoder
from bytelatent.models.head import VocabularyHead

Decoding = Callable[..., Iterator[dict[int, int]]]


class PaddedBatch:
    """Rows that each take one token in a step. It has the methods of a `ContinuousBatch`."""

    def __init__(self, model: Decoder, rows: Sequence[Row]) -> None:
        self._model, self._has_twin = model, False
        self.rows = list(rows)
        most = max(row.left for row in rows)
        self.logits, self._cache = read_prompts(model, [row.prompt for row in rows], most)

    def feed(self, tokens: Tensor) -> None:
        rows = len(tokens)
        # The compiler treats a size of 1 as a case of its own. So a lone row gets a twin, which
        # costs a GPU next to nothing, since it reads the weights once for both.
        if rows == 1 and tokens.is_cuda:
            if not self._has_twin:
                self._cache.keep([0, 0])
                self._has_twin = True
            tokens = tokens.repeat(2)
        positions = self._cache.advance(1).clamp(max=self._model.config.context_length - 1)
        logits = self._model(tokens[:, None], positions, VocabularyHead.logits, cache=self._cache)
        self.logits = logits[:rows, 0]

    def refill(self) -> None:
        """Only drops the rows that have finished."""
        going = [place for place, row in enumerate(self.rows) if row.left]
        if 0 < len(going) < len(self.rows):
            self._cache.keep(going)
            self.logits = self.logits[to_device(torch.tensor(going), self.logits.device)]
        self.rows = [self.rows[place] for place in going]


def in_batches(decode_batch: Decoding) -> Decoding:
    """From a decoding of one batch, makes one of any number of rows within `max_tokens`."""

    @wraps(decode_batch)
    def decode(
        model: Any,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        seeds: Sequence[int],
        is_finished: Callable[[int], bool],
        vocab_size: int | None = None,
        watch: Watch | None = None,
        options: DecodingOptions | None = None,
    ) -> Iterator[dict[int, int]]:
        def steps(batch: list[int]) -> Iterator[dict[int, int]]:
            def has_finished(place: int) -> bool:
                return is_finished(batch[place])

            def show(place: int, tokens: list[int], is_accepted: list[bool]) -> None:
                assert watch is not None
                watch(batch[place], tokens, is_accepted)

            own_prompts, own_seeds = [prompts[row] for row in batch], [seeds[row] for row in batch]
            for step in decode_batch(
                model, own_prompts, sampling, own_seeds, has_finished, vocab_size, watch and show
            ):
                yield {batch[place]: token for place, token in step.items()}

        lengths = [len(prompt) + sampling.max_new_tokens for prompt in prompts]
        for batch in batches_by_length(lengths, (options or DecodingOptions()).max_tokens):
            yield from steps(batch)

    return decode


def read_prompts(
    model: Decoder, texts: list[list[int]], new_tokens: int
) -> tuple[Tensor, BatchCache]:
    """Each text's next logits, and a cache with room for the new tokens."""
    length, device = max(map(len, texts)), model.device
    padding = [length - len(text) for text in texts]
    cache = model.new_cache(padding, length + new_tokens)
    # LongRoPE must see each row's own length.
    is_packed = model.config.short_context is None and model.config.network.packs_prompts
    if not is_packed:
        texts = [[0] * count + text for count, text in zip(padding, texts, strict=True)]
    tokens = to_device(torch.tensor([token for text in texts for token in text]), device)
    ends = to_device(torch.tensor(list(map(len, texts))).cumsum(0) - 1, device)

    def last_logits(head: VocabularyHead, hidden: Tensor) -> Tensor:
        return head.logits(hidden.flatten(0, 1)[ends])

    positions = cache.advance(length, is_packed)
    return model(tokens.view_as(positions), positions, last_logits, cache=cache), cache
