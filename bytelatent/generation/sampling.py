"""Chooses the next token."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from bytelatent.core.transfers import to_device
from bytelatent.generation.config import Sampling


def choose(logits: Tensor, sampling: Sampling, streams: Sequence[random.Random]) -> Tensor:
    """[rows, vocabulary] -> [rows]. Each row has its own stream, so batching changes no sample."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    top_k = min(sampling.top_k or logits.shape[1], logits.shape[1])
    scores, tokens = logits.topk(top_k)
    cumulative = ((scores - scores[:, :1]) / sampling.temperature).softmax(-1).cumsum(-1)
    last = (cumulative < sampling.top_p).sum(-1, keepdim=True).clamp(max=top_k - 1)
    draws = to_device(torch.tensor([[stream.random()] for stream in streams]), logits.device)
    chosen = torch.searchsorted(cumulative, draws * cumulative.gather(1, last)).minimum(last)
    return tokens.gather(1, chosen).squeeze(1)
