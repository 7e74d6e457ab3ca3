"""Chooses the next token."""

import random
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bytelatent.core.transfers import to_device
from bytelatent.generation.config import Sampling

# From about this size on, many tokens have less probability than a batch's rounding can shift.
_LARGE_VOCABULARY = 8192
_TOKENS_IN_A_HEAT = 256


def choose(logits: Tensor, sampling: Sampling, streams: Sequence[random.Random]) -> Tensor:
    """[rows, vocabulary] -> [rows]. Each row has its own stream, so batching changes no sample."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    if draws_by_race(sampling, logits.shape[-1]):
        return race(distribution(logits, sampling), streams)
    tokens, _, cumulative, last = _candidates(logits, sampling)
    draws = draw(streams, logits.device)
    chosen = torch.searchsorted(cumulative, draws * cumulative.gather(1, last)).minimum(last)
    return tokens.gather(1, chosen).squeeze(1)


def draws_by_race(sampling: Sampling, vocab_size: int) -> bool:
    if sampling.draw is None:
        return vocab_size >= _LARGE_VOCABULARY
    return sampling.draw == "race"


def race(weights: Tensor, streams: Sequence[random.Random]) -> Tensor:
    """[rows, vocabulary] -> [rows]: a token in proportion to its weight, by the Gumbel-max trick.

    A matmul rounds a row differently in each batch. That shifts every step of a cumulative
    distribution, and so changes about one token in 600 that is drawn by rank. A race changes only
    if it was all but tied. Heats race first and then the winner's tokens, which takes far fewer
    random numbers than one for each token.
    """
    if lacking := -weights.shape[1] % _TOKENS_IN_A_HEAT:
        weights = F.pad(weights, (0, lacking))
    heats = weights.unflatten(1, (-1, _TOKENS_IN_A_HEAT))  # [rows, heats, tokens]
    times = _exponentials(streams, heats.shape[1] + _TOKENS_IN_A_HEAT, weights.device)
    heat = (heats.sum(2) / times[:, _TOKENS_IN_A_HEAT:]).argmax(1)
    runners = heats[torch.arange(len(heats), device=heats.device), heat]
    return heat * _TOKENS_IN_A_HEAT + (runners / times[:, :_TOKENS_IN_A_HEAT]).argmax(1)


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
    scores, tokens = _likeliest(logits, top_k)
    shares = _shares(scores, sampling.temperature)
    cumulative = shares.cumsum(-1)
    last = (cumulative < sampling.top_p).sum(-1, keepdim=True).clamp(max=top_k - 1)
    return tokens, shares, cumulative, last


def _likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `topk`. numpy sorts a large vocabulary in a sixth of the time."""
    if not logits.is_cpu or count < _LARGE_VOCABULARY:
        return logits.topk(count)
    tokens = torch.from_numpy((-logits.float()).numpy().argsort())[..., :count]
    return logits.gather(-1, tokens), tokens


def _shares(logits: Tensor, temperature: float) -> Tensor:
    if temperature != 1:  # With the largest at 0, no temperature is so low that it overflows.
        logits = (logits - logits.amax(-1, keepdim=True)).div_(temperature)
    return logits.softmax(-1)
