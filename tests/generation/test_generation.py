import random
from collections import Counter

import pytest
import torch

from bytelatent.data.tokenizers import ByteTokenizer
from bytelatent.generation.decoding import decode
from bytelatent.generation.sampling import Sampling, choose
from bytelatent.generation.scoring import Request, score
from bytelatent.generation.text_model import TextModel
from tests.helpers import logits_of, random_decoder


@pytest.mark.parametrize("window", [None, 4])
def test_cached_batches_equal_uncached_single_rows(window):
    model, prompts = random_decoder(sliding_window=window), [[5], [9, 8, 7, 6, 5, 4, 3], [7, 7, 9]]
    lengths, rows = [12, 3, 8], [[], [], []]
    steps = decode(model, prompts, Sampling(), range(3), lambda row: len(rows[row]) == lengths[row])
    for step in steps:
        for row, token in step.items():
            rows[row].append(token)
    for prompt, length, generated in zip(prompts, lengths, rows, strict=True):
        tokens = list(prompt)
        for _ in range(length):
            tokens.append(logits_of(model, torch.tensor([tokens]))[0, -1].argmax().item())
        assert prompt + generated == tokens


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("max_tokens", [1, 40, 4096])
def test_scores_equal_plain_forward_passes_in_any_batching(window, max_tokens):
    model, shared = random_decoder(sliding_window=window), [3, 4, 5, 6, 7, 8]
    likeliest = logits_of(model, torch.tensor([shared]))[0, -1].argmax().item()
    endings = [[likeliest], [9, 10, 11, 12, 13], [20, 21], []]
    requests = [*(Request(shared, ending) for ending in endings), Request([1], [50, 51])]
    scores = score(model, requests, max_tokens)
    for (context, ending), actual in zip(requests, scores, strict=True):
        log_probs = logits_of(model, torch.tensor([context + ending]))[0].log_softmax(-1)
        expected = sum(log_probs[len(context) - 1 + i, t].item() for i, t in enumerate(ending))
        assert actual.log_prob == pytest.approx(expected, abs=1e-4)
    assert [each.is_greedy for each in scores[:3]] == [True, False, False]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.6, 0.3]),
        ({"temperature": 0.5}, [0.01 / 0.46, 0.36 / 0.46, 0.09 / 0.46]),
        ({"top_k": 2}, [0, 2 / 3, 1 / 3]),
        ({"top_p": 0.7}, [0, 2 / 3, 1 / 3]),
        ({"top_p": 0.5}, [0, 1, 0]),
    ],
)
def test_samples_follow_the_distribution(settings, expected):
    logits = torch.tensor([0.1, 0.6, 0.3]).log().expand(10_000, -1)
    sampling = Sampling(**{"temperature": 1.0} | settings)
    counts = Counter(choose(logits, sampling, [random.Random(0)] * 10_000).tolist())
    assert [counts[token] / 10_000 for token in range(3)] == pytest.approx(expected, abs=0.015)


def test_samples_do_not_depend_on_batching_and_end_before_a_stop_string():
    def generate(max_tokens, **settings):
        model = TextModel(random_decoder(), ByteTokenizer({}), True, max_tokens)
        sampling = Sampling(max_new_tokens=30, temperature=1.0, **settings)
        return model.generate(["", "a longer prompt", "x" * 100], sampling, [1, 2, 3])

    texts = generate(1)
    assert generate(4096) == texts
    stop = next(character for character in texts[1][5:] if character.isascii())
    assert generate(4096, stop=[stop]) == [text.partition(stop)[0] for text in texts]
