"""How a seed picks a token among many."""

import random

import pytest
import torch
from scipy.stats import chisquare

from bytelatent.generation.config import Sampling
from bytelatent.generation.sampling import choose, distribution

LARGE = 9000


def streams(count):
    return [random.Random(seed) for seed in range(count)]


def long_tailed(vocab_size):
    ranks = torch.randperm(vocab_size, generator=torch.Generator().manual_seed(0))
    return -(ranks + 1.0).log()


@pytest.mark.parametrize("draw", ["race", "by_rank"])
@pytest.mark.parametrize("settings", [{}, {"top_k": 40}, {"top_p": 0.8, "temperature": 0.7}])
def test_tokens_come_as_often_as_their_probabilities_say(draw, settings):
    logits, rows = long_tailed(600), 50_000
    sampling = Sampling(**{"temperature": 1.0, "draw": draw} | settings)
    found = choose(logits.expand(rows, -1), sampling, streams(rows)).bincount(minlength=600)
    shares = distribution(logits, sampling).double()
    assert not found[shares == 0].any()
    expected = rows * shares[shares > 0] / shares.sum()
    assert chisquare(found[shares > 0], expected).pvalue > 0.01


def test_rounding_changes_draws_by_rank_but_not_those_of_a_large_vocabulary_by_default():
    logits = long_tailed(LARGE).expand(1000, -1)
    rounded = logits + 1e-4 * torch.randn(LARGE, generator=torch.Generator().manual_seed(1))

    def changed(**settings):
        sampling = Sampling(temperature=1.0, **settings)
        first, second = (choose(each, sampling, streams(1000)) for each in (logits, rounded))
        return int((first != second).sum())

    assert changed() == 0 and changed(draw="by_rank") > 5


@pytest.mark.parametrize(("vocab_size", "draw"), [(300, None), (LARGE, "by_rank")])
def test_a_draw_by_rank_inverts_the_cumulative_distribution(vocab_size, draw):
    logits = long_tailed(vocab_size)
    shares, tokens = logits.double().softmax(0).sort(descending=True)
    expected = [tokens[(shares.cumsum(0) < each.random()).sum()] for each in streams(20)]
    found = choose(logits.expand(20, -1), Sampling(temperature=1.0, draw=draw), streams(20))
    assert found.tolist() == expected


def test_a_draw_by_rank_takes_tied_tokens_in_the_order_of_topk():
    logits = long_tailed(LARGE).bfloat16().float()
    scores, tokens = logits.topk(LARGE)
    cumulative = scores.double().softmax(0).cumsum(0)
    expected = [tokens[(cumulative < each.random()).sum()] for each in streams(20)]
    found = choose(logits.expand(20, -1), Sampling(temperature=1.0, draw="by_rank"), streams(20))
    assert found.tolist() == expected


@pytest.mark.parametrize("draw", ["race", "by_rank"])
def test_a_temperature_near_zero_takes_the_likeliest(draw):
    logits = long_tailed(LARGE) * 100 + 50
    found = choose(logits.expand(5, -1), Sampling(temperature=1e-60, draw=draw), streams(5))
    assert found.tolist() == [logits.argmax()] * 5
