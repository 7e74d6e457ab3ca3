"""Chooses the next token."""

import random
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bytelatent.core.transfers import to_device
from bytelatent.generation.config import Sampling

# From about this size on, many tokens have less probability than a batch's rounding can shift.
_LARGE_VOCABULARY = 8192
_BUCKET = 256  # tokens
_COLDEST = torch.finfo(torch.float32).tiny


def choose(logits: Tensor, sampling: Sampling, streams: Sequence[random.Random]) -> Tensor:
    """[rows, vocabulary] -> [rows]. Each row has its own stream, so batching changes no sample."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    if draws_by_race(sampling, logits.shape[-1]):
        return race(distribution(logits, sampling), streams)
    return _by_rank(logits, sampling, draw(streams, logits.device))


def _by_rank(logits: Tensor, sampling: Sampling, draws: Tensor) -> Tensor:
    """Inverts the cumulative distribution, with the likeliest tokens first."""
    count = _candidate_count(logits, sampling)
    if not _numpy_sorts_sooner(logits, count):
        scores, tokens = logits.topk(count)
        return tokens.gather(1, _rank_of(draws, scores, sampling)).squeeze(1)

    # The scores alone are sorted sooner still, and nearly always one token has the chosen score.
    scores = -torch.from_numpy(np.sort((-logits.float()).numpy()))[:, :count]
    ranks = _rank_of(draws, scores, sampling)
    has_the_score = (logits == scores.gather(1, ranks)).numpy()
    chosen = torch.from_numpy(has_the_score.argmax(1))
    for row in np.flatnonzero(np.count_nonzero(has_the_score, axis=1) != 1):
        chosen[row] = logits[row].topk(count).indices[ranks[row, 0]]
    return chosen


def _rank_of(draws: Tensor, scores: Tensor, sampling: Sampling) -> Tensor:
    """[rows, 1], among `scores` that descend."""
    _, cumulative, last = _nucleus(scores, sampling)
    return torch.searchsorted(cumulative, draws * cumulative.gather(1, last)).minimum(last)


def draws_by_race(sampling: Sampling, vocab_size: int) -> bool:
    if sampling.draw is None:
        return vocab_size >= _LARGE_VOCABULARY
    return sampling.draw == "race"


def race(weights: Tensor, streams: Sequence[random.Random]) -> Tensor:
    """[rows, vocabulary] -> [rows]: a token in proportion to its weight, by the Gumbel-max trick.

    A matmul rounds a row differently in each batch. That shifts every step of a cumulative
    distribution, and so changes about one token in 600 that is drawn by rank. A race changes only
    if it was all but tied. The vocabulary is cut into buckets: those race first, and then the
    winner's tokens, which takes far fewer random numbers than one for each token.
    """
    if lacking := -weights.shape[1] % _BUCKET:
        weights = F.pad(weights, (0, lacking))
    buckets = weights.unflatten(1, (-1, _BUCKET))  # [rows, buckets, tokens]
    times = _exponentials(streams, buckets.shape[1] + _BUCKET, weights.device)
    bucket = (buckets.sum(2) / times[:, _BUCKET:]).argmax(1)
    finalists = buckets[torch.arange(len(buckets), device=buckets.device), bucket]
    return bucket * _BUCKET + (finalists / times[:, :_BUCKET]).argmax(1)


def _exponentials(streams: Sequence[random.Random], count: int, device: torch.device) -> Tensor:
    """[rows, count], all above 0."""
    noise = bytearray().join(stream.randbytes(4 * count) for stream in streams)
    whole = torch.frombuffer(noise, dtype=torch.uint32).view(len(streams), count)
    uniform = (whole.double() + 0.5) / 2**32
    return to_device(-uniform.log().float(), device)


def log_probs_of(tokens: Tensor, logits: Tensor, sampling: Sampling) -> Tensor:
    """[rows]: at the temperature, which greedy decoding takes as 1, and before any cut-off."""
    temperature = sampling.temperature or 1.0
    scores = logits if temperature == 1 else logits / temperature
    return scores.log_softmax(-1).gather(1, tokens[:, None]).squeeze(1)


def distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """[..., vocabulary] -> the same: the probabilities by which `choose` samples."""
    if sampling.top_k is None and sampling.top_p == 1:
        return _shares(logits, sampling.temperature)
    count = _candidate_count(logits, sampling)
    if _numpy_sorts_sooner(logits, count):
        tokens = torch.from_numpy((-logits.float()).numpy().argsort())[..., :count]
    else:
        tokens = logits.topk(count).indices
    shares, cumulative, last = _nucleus(logits.gather(-1, tokens), sampling)
    is_kept = torch.arange(tokens.shape[-1], device=logits.device) <= last
    kept = shares * is_kept / cumulative.gather(-1, last)
    return torch.zeros_like(logits).scatter(-1, tokens, kept)


def draw(streams: Sequence[random.Random], device: torch.device, count: int = 1) -> Tensor:
    """[rows, count] uniform numbers."""
    numbers = [[stream.random() for _ in range(count)] for stream in streams]
    return to_device(torch.tensor(numbers), device)


def _candidate_count(logits: Tensor, sampling: Sampling) -> int:
    return min(sampling.top_k or logits.shape[-1], logits.shape[-1])


def _numpy_sorts_sooner(logits: Tensor, count: int) -> bool:
    """It sorts a large vocabulary in a sixth of the time that `topk` takes."""
    return logits.is_cpu and count >= _LARGE_VOCABULARY


def _nucleus(scores: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor, Tensor]:
    """Of `scores` that descend: their shares, the running sum, and the last rank in the top p."""
    shares = _shares(scores, sampling.temperature)
    cumulative = shares.cumsum(-1)
    last = (cumulative < sampling.top_p).sum(-1, keepdim=True).clamp(max=scores.shape[-1] - 1)
    return shares, cumulative, last


def _shares(logits: Tensor, temperature: float) -> Tensor:
    if temperature != 1:  # With the largest at 0, no temperature is so low that it overflows.
        logits = (logits - logits.amax(-1, keepdim=True)).div_(max(temperature, _COLDEST))
    return logits.softmax(-1)
