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
    tokens, _, cumulative, last = _candidates(logits, sampling)
    draws = draw(streams, logits.device)
    chosen = torch.searchsorted(cumulative, draws * cumulative.gather(1, last)).minimum(last)
    return tokens.gather(1, chosen).squeeze(1)


def log_probs_of(tokens: Tensor, logits: Tensor, sampling: Sampling) -> Tensor:
    """[rows]: at the temperature, which greedy decoding takes as 1, and before any cut-off."""
    temperature = sampling.temperature or 1.0
    scores = logits if temperature == 1 else logits / temperature
    return scores.log_softmax(-1).gather(1, tokens[:, None]).squeeze(1)


def distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """[..., vocabulary] -> the same: the probabilities by which `choose` samples."""
    tokens, shares, cumulative, last = _candidates(logits, sampling)
    is_kept = torch.arange(tokens.shape[-1], device=logits.device) <= last
    kept = shares * is_kept / cumulative.gather(-1, last)
    return torch.zeros_like(logits).scatter(-1, tokens, kept)


def draw(streams: Sequence[random.Random], device: torch.device, count: int = 1) -> Tensor:
    """[rows, count] uniform numbers."""
    numbers = [[stream.random() for _ in range(count)] for stream in streams]
    return to_device(torch.tensor(numbers), device)


def _candidates(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The top k tokens, their shares, the running sum of those, and the last place in the top p."""
    top_k = min(sampling.top_k or logits.shape[-1], logits.shape[-1])
    scores, tokens = logits.topk(top_k)
    shares = ((scores - scores[..., :1]) / sampling.temperature).softmax(-1)
    cumulative = shares.cumsum(-1)
    last = (cumulative < sampling.top_p).sum(-1, keepdim=True).clamp(max=top_k - 1)
    return tokens, shares, cumulative, last
