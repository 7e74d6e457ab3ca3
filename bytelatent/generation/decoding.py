"""Batched generation with a key and value cache."""

import random
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from bytelatent.generation.sampling import Sampling, choose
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

    length = max(map(len, prompts))
    padding = [length - len(prompt) for prompt in prompts]
    padded = [[0] * count + list(prompt) for count, prompt in zip(padding, prompts, strict=True)]
    tokens = torch.tensor(padded, device=model.device)
    cache = KVCache(torch.tensor(padding, device=model.device), length + sampling.max_new_tokens)
    streams = {row: random.Random(seed) for row, seed in enumerate(seeds)}
    for _ in range(sampling.max_new_tokens):
        logits = model(tokens, cache.advance(tokens.shape[1]), last_logits, cache=cache)
        tokens = choose(logits, sampling, list(streams.values()))[:, None]
        yield dict(zip(streams, tokens.flatten().tolist(), strict=True))
        going = {place: row for place, row in enumerate(streams) if not is_finished(row)}
        if not going:
            return
        if len(going) < len(streams):
            places = torch.tensor(list(going), device=model.device)
            cache.keep(places)
            tokens, streams = tokens[places], {row: streams[row] for row in going.values()}
