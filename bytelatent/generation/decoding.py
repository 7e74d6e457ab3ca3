"""Batched generation with a key and value cache."""

import random
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from bytelatent.generation.config import Sampling
from bytelatent.generation.sampling import choose
from bytelatent.models.cache import KVCache
from bytelatent.models.decoder import Decoder
from bytelatent.models.head import VocabularyHead


@torch.inference_mode()
def decode(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    seeds: Sequence[int],
    is_finished: Callable[[int], bool],
    vocab_size: int | None = None,
) -> Iterator[dict[int, int]]:
    """Yields, step by step, each unfinished row's next token.

    `is_finished(row)` is asked after each step. Ids from `vocab_size` on are padding that the
    tokenizer lacks, and are never chosen.
    """

    def last_logits(head: VocabularyHead, hidden: Tensor) -> Tensor:
        return head.logits(hidden[:, -1])[:, :vocab_size]

    texts = {row: list(prompt) for row, prompt in enumerate(prompts)}
    streams = [random.Random(seed) for seed in seeds]
    tokens, cache = _start(model, list(texts.values()), sampling.max_new_tokens)
    for left in reversed(range(sampling.max_new_tokens)):
        logits = model(tokens, cache.advance(tokens.shape[1]), last_logits, cache=cache)
        tokens = choose(logits, sampling, [streams[row] for row in texts])[:, None]
        chosen = dict(zip(texts, tokens.flatten().tolist(), strict=True))
        yield chosen
        going = {place: row for place, row in enumerate(texts) if not is_finished(row)}
        if not going:
            return
        texts = {row: [*texts[row], chosen[row]] for row in going.values()}
        if any(len(text) - 1 == model.config.short_context for text in texts.values()):
            tokens, cache = _start(model, list(texts.values()), left)  # its keys rotate anew
        elif len(going) < len(chosen):
            places = torch.tensor(list(going), device=model.device)
            cache.keep(places)
            tokens = tokens[places]


def _start(model: Decoder, texts: list[list[int]], new_tokens: int) -> tuple[Tensor, KVCache]:
    """The texts, padded on the left, and an empty cache for them."""
    length = max(map(len, texts))
    padding = [length - len(text) for text in texts]
    padded = [[0] * count + text for count, text in zip(padding, texts, strict=True)]
    cache = KVCache(torch.tensor(padding, device=model.device), length + new_tokens)
    return torch.tensor(padded, device=model.device), cache
