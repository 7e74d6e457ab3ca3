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
    texts = {row: list(prompt) for row, prompt in enumerate(prompts)}
    streams = [random.Random(seed) for seed in seeds]
    logits, cache = read_prompts(model, list(texts.values()), sampling.max_new_tokens)
    for left in reversed(range(sampling.max_new_tokens)):
        tokens = choose(logits[:, :vocab_size], sampling, [streams[row] for row in texts])
        chosen = dict(zip(texts, tokens.tolist(), strict=True))
        yield chosen
        going = {place: row for place, row in enumerate(texts) if not is_finished(row)}
        if not going or not left:
            return
        texts = {row: [*texts[row], chosen[row]] for row in going.values()}
        if any(len(text) - 1 == model.config.short_context for text in texts.values()):
            logits, cache = read_prompts(model, list(texts.values()), left)  # its keys rotate anew
            continue
        if len(going) < len(chosen):
            places = torch.tensor(list(going), device=model.device)
            cache.keep(places)
            tokens = tokens[places]
        logits = model(tokens[:, None], cache.advance(1), VocabularyHead.logits, cache=cache)[:, 0]


def read_prompts(model: Decoder, texts: list[list[int]], new_tokens: int) -> tuple[Tensor, KVCache]:
    """Each text's next logits, and a cache with room for the new tokens."""
    length, device = max(map(len, texts)), model.device
    padding = [length - len(text) for text in texts]
    cache = model.new_cache(torch.tensor(padding, device=device), length + new_tokens)
    # LongRoPE must see each row's own length, and a patcher its own bytes.
    is_packed = model.config.short_context is None and model.config.blt is None
    if not is_packed:
        texts = [[0] * count + text for count, text in zip(padding, texts, strict=True)]
    tokens = torch.tensor([token for text in texts for token in text], device=device)
    ends = torch.tensor(list(map(len, texts)), device=device).cumsum(0) - 1

    def last_logits(head: VocabularyHead, hidden: Tensor) -> Tensor:
        return head.logits(hidden.flatten(0, 1)[ends])

    positions = cache.advance(length, is_packed)
    return model(tokens.view_as(positions), positions, last_logits, cache=cache), cache
