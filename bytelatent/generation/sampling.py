"""Chooses the next token."""

import random
from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from bytelatent.core.schema import Section


class Sampling(Section):
    max_new_tokens: PositiveInt = 128
    """Most tokens in a continuation."""
    temperature: NonNegativeFloat = 0.0
    """0 always takes the likeliest token."""
    top_k: PositiveInt | None = None
    """Sample among this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the fewest tokens whose probabilities reach this."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Strings that end a continuation, and are left out of it."""


def choose(logits: Tensor, sampling: Sampling, streams: Sequence[random.Random]) -> Tensor:
    """[rows, vocabulary] -> [rows]. Each row has its own stream, so batching changes no sample."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    top_k = min(sampling.top_k or logits.shape[1], logits.shape[1])
    scores, tokens = logits.topk(top_k)
    cumulative = ((scores - scores[:, :1]) / sampling.temperature).softmax(-1).cumsum(-1)
    last = (cumulative < sampling.top_p).sum(-1, keepdim=True).clamp(max=top_k - 1)
    draws = torch.tensor([[stream.random()] for stream in streams], device=logits.device)
    chosen = torch.searchsorted(cumulative, draws * cumulative.gather(1, last)).minimum(last)
    return tokens.gather(1, chosen).squeeze(1)
