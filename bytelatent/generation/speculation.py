"""Generation in which multi-token prediction drafts, and the trunk checks all drafts at once."""

import random
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bytelatent.core.built_ins import DECODINGS
from bytelatent.core.masks import MaskSpec
from bytelatent.core.transfers import to_device
from bytelatent.generation.acceptance import Draft, Sampler
from bytelatent.generation.compiled import compiled_steps
from bytelatent.generation.config import Sampling
from bytelatent.generation.decoding import decode
from bytelatent.generation.padded import in_batches
from bytelatent.generation.rows import DecodingOptions, Watch
from bytelatent.models.caches.slot_cache import new_stack_cache
from bytelatent.models.decoder import Decoder
from bytelatent.models.head import VocabularyHead


@DECODINGS.register("speculative")
def decode_speculatively(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    seeds: Sequence[int],
    is_finished: Callable[[int], bool],
    vocab_size: int | None = None,
    watch: Watch | None = None,
    options: DecodingOptions | None = None,
) -> Iterator[dict[int, int]]:
    """As `decode`, but a step has tokens only for the rows that have got so far."""
    # Ranks in lockstep must all run the same blocks, and LongRoPE's keys change on the way.
    cannot_draft = model.in_lockstep or model.config.short_context
    # Whoever wants log-probabilities has many rows, which gain more from batching than from drafts.
    wants_log_probs = options is not None and options.on_log_prob is not None
    steps = decode if cannot_draft or wants_log_probs else _decode_with_drafts
    return steps(model, prompts, sampling, seeds, is_finished, vocab_size, watch, options)


@in_batches
@torch.inference_mode()
def _decode_with_drafts(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    seeds: Sequence[int],
    is_finished: Callable[[int], bool],
    vocab_size: int | None,
    watch: Watch | None,
) -> Iterator[dict[int, int]]:
    left = dict.fromkeys(range(len(prompts)), sampling.max_new_tokens)  # by unfinished row
    sampler = Sampler(sampling, [random.Random(seed) for seed in seeds], vocab_size)
    with compiled_steps(model):
        batch = _Batch(model, sampler, prompts, sampling.max_new_tokens)
        gained = batch.read_prompts(prompts)
        while True:
            rows = list(left)
            for place in range(max(map(len, gained))):
                pairs = zip(rows, gained, strict=True)
                step = {row: new[place] for row, new in pairs if place < len(new) and row in left}
                yield step
                for row in step:
                    left[row] -= 1
                    if not left[row] or is_finished(row):
                        del left[row]
            if not left:
                return
            if len(left) < len(rows):
                batch.keep([place for place, row in enumerate(rows) if row in left])
            gained = batch.check_drafts()


class _Batch:
    """The unfinished rows. Each has a newest token that the trunk has yet to see, and drafts."""

    def __init__(
        self, model: Decoder, sampler: Sampler, prompts: Sequence[Sequence[int]], new_tokens: int
    ) -> None:
        self._model, self._sampler = model, sampler
        length = max(map(len, prompts))
        padding = [length - len(prompt) for prompt in prompts]
        # A draft that only some rows reject leaves a gap in their cache.
        capacity = length + new_tokens * (model.config.mtp.depth + 1)
        self._cache, *caches = (
            new_stack_cache(model.config, padding, capacity, model.device)
            for _ in range(1 + len(model.later_blocks))
        )
        self._module_caches = dict(zip(model.later_blocks, caches, strict=True))
        self._newest = torch.empty(0)  # [rows]
        self._drafts: list[Draft] = []

    def keep(self, places: list[int]) -> None:
        kept = to_device(torch.tensor(places), self._model.device)
        for cache in (self._cache, *self._module_caches.values()):
            cache.keep(places)
        self._sampler.streams = [self._sampler.streams[place] for place in places]
        self._newest = self._newest[kept]
        self._drafts = [draft.of_rows(kept) for draft in self._drafts]

    def read_prompts(self, prompts: Sequence[Sequence[int]]) -> list[list[int]]:
        """Returns each row's first token."""
        length, device = max(map(len, prompts)), self._model.device
        padded = [[0] * (length - len(prompt)) + list(prompt) for prompt in prompts]
        tokens = to_device(torch.tensor(padded), device)
        for cache in self._module_caches.values():
            cache.advance(length, packed=True)
        positions = self._cache.advance(length, packed=True)

        def read(head: VocabularyHead, packed: Tensor) -> None:
            hidden = self._cache.unpack(packed)
            self._newest = self._sampler.draft(head.logits(hidden[:, -1])).token
            last = torch.full_like(self._newest, length - 1)
            self._draft(head, hidden, tokens, positions, last)

        self._model(self._cache.pack(tokens), positions, read, cache=self._cache)
        return self._newest[:, None].tolist()

    def check_drafts(self) -> list[list[int]]:
        """Returns each row's new tokens: the drafts that it accepts, and one more."""
        tokens = torch.stack([self._newest, *(draft.token for draft in self._drafts)], dim=1)
        for cache in self._module_caches.values():
            cache.advance_on_trial(tokens.shape[1])
        # Drafts may go past the context's end. Nothing that follows from those is used.
        positions = self._cache.advance_on_trial(tokens.shape[1])
        positions = positions.clamp(max=self._model.config.context_length - 1)

        def read(head: VocabularyHead, hidden: Tensor) -> Tensor:
            accepted, self._newest = self._sampler.judge(head.logits(hidden), self._drafts)
            self._draft(head, hidden, tokens, positions, last=accepted)
            return torch.cat([accepted[:, None], self._newest[:, None], tokens[:, 1:]], dim=1)

        results = self._model(tokens, positions, read, cache=self._cache).tolist()
        gained = [[*drafts[:accepted], newest] for accepted, newest, *drafts in results]
        for cache in (self._cache, *self._module_caches.values()):
            cache.accept([len(new) for new in gained])
        return gained

    def _draft(
        self, head: VocabularyHead, hidden: Tensor, tokens: Tensor, positions: Tensor, last: Tensor
    ) -> None:
        """From the trunk's `hidden` states of `tokens`, of which each row keeps up to its `last`.

        A module after the first is told drafts, and keeps them in its cache even if they are then
        rejected. That costs some later drafts, and never changes the text.
        """
        model, rows = self._model, torch.arange(len(tokens), device=tokens.device)
        if not self._module_caches:
            heads = map(head.with_weight, model.mtp.weights())
            self._drafts = [self._sampler.draft(each.logits(hidden[rows, last])) for each in heads]
            return
        self._drafts, following = [], self._newest
        for layer, cache in self._module_caches.items():
            tokens = F.pad(tokens[:, 1:], (0, 1)).scatter(1, last[:, None], following[:, None])
            context = model.attention_context(MaskSpec(positions), cache)
            packed = model.mtp.step(model, layer, cache.pack(hidden), cache.pack(tokens), context)
            hidden = cache.unpack(packed)
            self._drafts.append(self._sampler.draft(head.logits(hidden[rows, last])))
            following = self._drafts[-1].token
