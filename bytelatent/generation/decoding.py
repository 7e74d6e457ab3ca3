"""Batched generation with a key and value cache."""

import random
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from bytelatent.core.built_ins import DECODINGS
from bytelatent.core.transfers import Download, to_device
from bytelatent.generation.compiled import compiled_steps
from bytelatent.generation.config import Sampling
from bytelatent.generation.sampling import choose
from bytelatent.models.cache import Cache
from bytelatent.models.decoder import Decoder
from bytelatent.models.head import VocabularyHead

# After each pass over a draft: a row, its likeliest tokens, and which of those were accepted.
Watch = Callable[[int, list[int], list[bool]], None]


@DECODINGS.register("token_by_token")
@torch.inference_mode()
def decode(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    seeds: Sequence[int],
    is_finished: Callable[[int], bool],
    vocab_size: int | None = None,
    watch: Watch | None = None,
) -> Iterator[dict[int, int]]:
    """Yields, step by step, each unfinished row's next token.

    `is_finished(row)` is asked after each step. Ids from `vocab_size` on are padding that the
    tokenizer lacks, and are never chosen. There are no drafts to `watch`.
    """
    texts = {row: list(prompt) for row, prompt in enumerate(prompts)}
    streams = [random.Random(seed) for seed in seeds]
    with compiled_steps(model):
        batch = _Batch(model, list(texts.values()), sampling.max_new_tokens)
        for left in reversed(range(sampling.max_new_tokens)):
            tokens = choose(batch.logits[:, :vocab_size], sampling, [streams[row] for row in texts])
            download = Download(tokens)
            # A GPU starts on the next step while the host reads these tokens and turns them into
            # text. A row that turns out to have finished has then taken one step too many.
            runs_ahead = left > 0 and _is_asynchronous(model) and _can_all_go_on(model, texts)
            if runs_ahead:
                batch.feed(tokens)
            chosen = dict(zip(texts, download.result().tolist(), strict=True))
            yield chosen

            going = {place: row for place, row in enumerate(texts) if not is_finished(row)}
            if not going or not left:
                return
            for row, token in chosen.items():
                texts[row].append(token)
            texts = {row: texts[row] for row in going.values()}
            if any(len(text) - 1 == model.config.short_context for text in texts.values()):
                batch = _Batch(model, list(texts.values()), left)  # its keys rotate anew
                continue
            if len(going) < len(chosen):
                tokens = tokens[batch.keep(list(going))]
            if not runs_ahead:
                batch.feed(tokens)


def _is_asynchronous(model: Decoder) -> bool:
    return model.device.type == "cuda"


def _can_all_go_on(model: Decoder, texts: dict[int, list[int]]) -> bool:
    """Whether each text has a position for its next token, and keeps its rotation with it."""
    config = model.config
    lengths = {len(text) for text in texts.values()}
    return max(lengths) < config.context_length and config.short_context not in lengths


class _Batch:
    """The unfinished rows: their cache, and their next logits [rows, vocabulary]."""

    def __init__(self, model: Decoder, texts: list[list[int]], new_tokens: int) -> None:
        self._model, self._has_twin = model, False
        self.logits, self._cache = read_prompts(model, texts, new_tokens)

    def keep(self, places: list[int]) -> Tensor:
        """Drops the other rows. Returns `places` on the device."""
        kept = to_device(torch.tensor(places), self.logits.device)
        self._cache.keep(places)
        self.logits = self.logits[kept]
        return kept

    def feed(self, tokens: Tensor) -> None:
        """Takes each row's next token, [rows]."""
        rows = len(tokens)
        # The compiler treats a size of 1 as a case of its own. So a lone row gets a twin, which
        # costs a GPU next to nothing, since it reads the weights once for both.
        if rows == 1 and _is_asynchronous(self._model):
            if not self._has_twin:
                self._cache.keep([0, 0])
                self._has_twin = True
            tokens = tokens.repeat(2)
        positions = self._cache.advance(1)
        logits = self._model(tokens[:, None], positions, VocabularyHead.logits, cache=self._cache)
        self.logits = logits[:rows, 0]


def read_prompts(model: Decoder, texts: list[list[int]], new_tokens: int) -> tuple[Tensor, Cache]:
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
