import random
from collections import Counter

import pytest
import torch

from bytelatent.core.errors import UserError
from bytelatent.data.tokenizers import ByteTokenizer
from bytelatent.generation.config import Sampling
from bytelatent.generation.continuation import Continuation
from bytelatent.generation.decoding import decode
from bytelatent.generation.sampling import choose
from bytelatent.generation.scoring import Request, score
from bytelatent.generation.text_model import TextModel
from tests.generation.models import SHORTCUTS
from tests.helpers import logits_of, random_decoder

LONG_ROPE = {"rope_type": "longrope", "factor": 8, "original_max_position_embeddings": 8}
MODELS = [
    {},
    {"sliding_window": 4, "window_pattern": "SF", "attention_softcap": 1.0},
    {"positions": "alibi", "kv_share_factor": 2},
    {"positions": "learned"},
    SHORTCUTS | {"positions": "learned"},
    {"mla": {"kv_rank": 10, "rope_dim": 4, "value_dim": 6}, "n_kv_heads": None, "moe": {}},
    {"rope_scaling": LONG_ROPE | {"short_factor": [1, 1, 2, 2], "long_factor": [3, 5, 7, 9]}},
]


@pytest.mark.parametrize("settings", MODELS)
def test_cached_batches_equal_uncached_single_rows(settings):
    model, prompts = random_decoder(**settings), [[5], [9, 8, 7, 6, 5, 4, 3], [7, 7, 9]]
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


@pytest.mark.parametrize("settings", MODELS)
@pytest.mark.parametrize("max_tokens", [1, 40, 4096])
def test_scores_equal_plain_forward_passes_in_any_batching(settings, max_tokens):
    model, shared = random_decoder(**settings), [3, 4, 5, 6, 7, 8]
    likeliest = logits_of(model, torch.tensor([shared]))[0, -1].argmax().item()
    endings = [[likeliest], [9, 10, 11, 12, 13], [20, 21], [], [9, 10, 11, 30], [9]]
    requests = [*(Request(shared, ending) for ending in endings), Request([1], [50, 51])]
    requests += [Request([2, 3], [7, 8, *ending]) for ending in ([9, 10], [9, 11], [4, 5, 6], [])]
    scores = score(model, requests, max_tokens)
    for (context, ending), actual in zip(requests, scores, strict=True):
        log_probs = logits_of(model, torch.tensor([context + ending[:-1]]))[0].log_softmax(-1)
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
        model = TextModel(random_decoder(), ByteTokenizer({}), True, 1, max_tokens)
        sampling = Sampling(max_new_tokens=30, temperature=1.0, **settings)
        return model.generate(["", "a longer prompt", "x" * 100], sampling, [1, 2, 3])

    texts = generate(1)
    assert generate(4096) == texts
    stop = next(character for character in texts[1][5:] if character.isascii())
    assert generate(4096, stop=[stop]) == [text.partition(stop)[0] for text in texts]


def test_choices_feed_their_context_and_their_common_opening_once():
    model, fed = random_decoder(), []
    model.embedding.register_forward_hook(lambda _, ids, __: fed.append(ids[0].numel()))
    score(model, [Request([1] * 20, [2, 2, 2, n, n, n]) for n in range(3, 7)], 4096)
    assert fed == [20 + 3 + 4 * 2]


@pytest.mark.parametrize("stop", [[], ["\x1b\x00", "zz"]])
def test_a_stream_adds_up_to_the_whole_text(stop):
    model = TextModel(random_decoder(), ByteTokenizer({}), True, 1, 4096)
    sampling = Sampling(max_new_tokens=60, temperature=2.0, stop=stop)
    for seed in range(5):
        pieces = list(model.stream("a", sampling, seed))
        assert ["".join(pieces)] == model.generate(["a"], sampling, [seed])
    assert len(pieces) > 5


def test_a_stream_holds_back_part_of_a_character_or_of_a_stop_string():
    tokenizer = ByteTokenizer({})
    row, shown = Continuation(tokenizer, [1], ["END"], [], 99), []
    for token in tokenizer.encode("é ENo END"):
        row.add(token)
        shown.append(row.settled_text())
    assert shown == ["", "é", "é ", "é ", "é ", "é ENo", *["é ENo "] * 4]
    assert row.is_finished


def test_extra_end_tokens_end_a_text_and_are_left_out():
    model = TextModel(random_decoder(), ByteTokenizer({}), True, 1, 4096)
    sampling = Sampling(max_new_tokens=50, temperature=1.0)
    [text] = model.generate(["a"], sampling, [3])
    end = next(character for character in text[4:] if character.isascii())
    for token in (end, ord(end) + 4):
        ending = sampling.model_copy(update={"end_tokens": [token]})
        assert model.generate(["a"], ending, [3]) == [text.partition(end)[0]]
    with pytest.raises(UserError, match="give it in stop"):
        model.generate(["a"], Sampling(end_tokens=["two"]), [0])


def test_padding_of_the_vocabulary_is_never_generated():
    model, tokenizer = random_decoder(vocab_size=2000), ByteTokenizer({})
    sampling = Sampling(max_new_tokens=40, temperature=5.0)
    steps = decode(model, [[5]], sampling, [0], lambda _: False, tokenizer.vocab_size)
    assert max(step[0] for step in steps) < 260
