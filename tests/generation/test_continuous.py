"""Rows that come and go, and prompts that share their openings, against plain forward passes."""

import random

import pytest
import torch
from torch.utils._pytree import tree_leaves

import bytelatent as bl
from bytelatent.data.chat.renderer import with_template
from bytelatent.data.tokenizers import ByteTokenizer
from bytelatent.generation import continuous
from bytelatent.generation.config import Sampling
from bytelatent.generation.conversation import Conversation
from bytelatent.generation.text_model import TextModel
from bytelatent.models.caches.masked_rows import MaskedRows
from bytelatent.models.caches.ranged_rows import RangedRows
from tests.generation.gpu_path import take_the_gpu_path
from tests.generation.models import KINDS, small_model
from tests.helpers import logits_of

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

TOKEN_BY_TOKEN = [kind for kind in KINDS if "diffusion" not in kind]
SAMPLING = Sampling(temperature=1.5, max_new_tokens=9)
SHOTS = list(range(10, 34))


def text_model(decoder, max_tokens):
    return TextModel(decoder, ByteTokenizer({}), False, 1, max_tokens)


def tokens_of(row):
    return [*row.tokens, *[row.end_token] * (row.end_token is not None)]


def assert_is_of_plain_passes(decoder, rows):
    """Each token has the log-probability that a pass over its own text alone gives it."""
    for row in rows:
        text, start = row.prompt + tokens_of(row), len(row.prompt)
        if decoder.config.short_context:  # whose every token depends on the length
            passes = [torch.tensor([text[:stop]]) for stop in range(start, len(text))]
            logits = torch.stack([logits_of(decoder, each)[0, -1] for each in passes])
        else:
            logits = logits_of(decoder, torch.tensor([text]))[0, start - 1 : -1]
        log_probs = (logits[:, :260] / SAMPLING.temperature).log_softmax(-1)
        expected = log_probs[range(len(logits)), text[start:]]
        assert row.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def fed_tokens(decoder):
    """A list that gets the shape of each pass."""
    shapes = []
    decoder.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


def mixed_prompts():
    """Twins, prompts that are openings of others, forks at several depths, and loners."""
    question = [*SHOTS, *range(40, 50)]
    prompts = [question, [5], question, SHOTS, [*SHOTS, 60], [*question, 7, 8], [*SHOTS[:3], 9]]
    return [*prompts, [9, 8, 7, 6, 5, 4, 3], [9, 8, 7, 6, 5, 4, 2], [5], [*SHOTS, 61, 62, 63]]


@pytest.mark.parametrize("kind", TOKEN_BY_TOKEN)
@pytest.mark.parametrize("path", ["cpu", "gpu"])
def test_a_rows_result_does_not_depend_on_the_rows_beside_it(kind, path, monkeypatch):
    decoder, prompts = small_model(kind), mixed_prompts()
    seeds, limits = range(len(prompts)), [9, 2, 4, 7, 1, 3, 9, 6, 2, 8, 5]

    def generate(max_tokens):
        return text_model(decoder, max_tokens).go_on(prompts, SAMPLING, seeds, limits, True)

    alone = generate(1)
    if path == "gpu":
        take_the_gpu_path(monkeypatch, "flash")
    for max_tokens in (150, 4096):
        rows = generate(max_tokens)
        assert list(map(tokens_of, rows)) == list(map(tokens_of, alone))
        assert_is_of_plain_passes(decoder, rows)
    assert all(row.has_ended or len(row.tokens) == n for row, n in zip(rows, limits, strict=True))


@pytest.mark.parametrize("kind", ["grouped queries", "hybrid", "latent attention and experts"])
@pytest.mark.parametrize("endings", [[[]], [[], [3], [4, 5], [4, 6, 7]]])
def test_a_trunk_takes_no_slots_and_changes_no_score(kind, endings, monkeypatch):
    monkeypatch.setattr(continuous, "_KEYS_WORTH_A_TRUNK", 1)
    decoder = small_model(kind)
    prompts, passes = [[*SHOTS, *ending] for ending in endings] * 6, fed_tokens(decoder)
    budget = len(SHOTS) + 5 * (SAMPLING.max_new_tokens + len(endings[-1]))
    rows = text_model(decoder, budget).go_on(prompts, SAMPLING, range(len(prompts)), None, True)
    # Each row of a recurrent model has a state, and so counts in full.
    assert max(count for count, _ in passes) == (2 if kind == "hybrid" else 5)
    assert_is_of_plain_passes(decoder, rows)


@pytest.mark.parametrize("kind", ["windows", "hybrid"])
@pytest.mark.parametrize("max_tokens", [1, 130, 4096])
def test_shots_and_a_groups_prompt_are_read_once(kind, max_tokens):
    decoder = small_model(kind)
    questions = [[*SHOTS, *[number] * (5 + number % 3)] for number in range(50, 55)]
    passes = fed_tokens(decoder)
    text_model(decoder, max_tokens).go_on(questions * 4, SAMPLING, range(20))
    read = sum(length for _, length in passes if length > 1)
    assert read == len(SHOTS) + sum(len(each) - len(SHOTS) for each in questions)


def test_a_finished_row_gives_its_place_to_a_waiting_one():
    decoder, limits = small_model("grouped queries"), [40, *[4] * 10]
    passes = fed_tokens(decoder)
    model = text_model(decoder, 2 * (3 + 40))
    rows = model.go_on([[5, 6, 7]] * 11, Sampling(max_new_tokens=40), range(11), limits)
    assert [len(row.tokens) for row in rows] == limits
    # Batches that wait for their slowest row would take 39 steps for the first, and 15 more.
    assert passes == [(1, 3), *[(2, 1)] * 39]


@pytest.mark.parametrize("seed", range(4))
def test_the_cache_keeps_within_its_budget(seed, monkeypatch):
    draw, slots, allocate = random.Random(seed), [], MaskedRows._allocate

    def noting(cache, like):
        stored = allocate(cache, like)
        slots.append(stored.shape[1] * stored.shape[2])
        return stored

    monkeypatch.setattr(MaskedRows, "_allocate", noting)
    prompts = [draw.choices(range(4, 9), k=draw.choice([2, 3, 30, 150])) for _ in range(24)]
    decoder = small_model("grouped queries")
    rows = text_model(decoder, 200).go_on(prompts, SAMPLING, range(24), None, True)
    assert 100 < max(slots) <= 200
    assert_is_of_plain_passes(decoder, rows)


@pytest.mark.parametrize("kind", ["windows", "hybrid", "shortcuts", "sinks", "longrope"])
@pytest.mark.parametrize("path", ["cpu", "gpu"])
def test_later_turns_go_on_from_what_earlier_ones_left(kind, path, monkeypatch):
    if path == "gpu":
        take_the_gpu_path(monkeypatch, "flash")
    decoder = small_model(kind)
    model, passes = text_model(decoder, 4096), fed_tokens(decoder)
    prompts, result, finished = [SHOTS, SHOTS, [7, 8, 9]], [70, 71, 72], []
    with model.remembering():
        for turn in range(3):
            passes.clear()
            rows = model.go_on(prompts, SAMPLING, range(turn, turn + 3), [9, 2, 5], True)
            read = sum(length for _, length in passes if length > 1)
            prompts = [row.prompt + tokens_of(row) + result for row in rows]
            finished += rows
    # A GPU runs past a row's end. A state cannot be wound back, so that reply is read again.
    most = {"cpu": 3 * (1 + len(result)), "gpu": 3 * len(result) + 9 + 2 + 5}[path]
    assert read <= most or kind == "longrope"
    assert_is_of_plain_passes(decoder, finished)


def test_a_memory_that_is_full_only_costs_time():
    decoder = small_model("hybrid")
    model, prompts = text_model(decoder, 70), [[number] * 20 for number in range(5, 9)]
    with model.remembering():
        for _ in range(3):
            rows = model.go_on(prompts, SAMPLING, range(4), None, True)
            assert_is_of_plain_passes(decoder, rows)
            assert 0 < model._memories[0]._used <= 35 or len(prompts[0]) > 35
            prompts = [[*row.prompt, *row.tokens, 70] for row in rows]


@bl.register_part("running_mean_of_all")
class RunningMean(bl.Mixer):
    """Its state is every input so far, so no two rows' states need have one shape."""

    def forward(self, x, starts, state):
        seen = {"x": x, "starts": starts, "nothing": None}
        if state is not None:
            seen |= {name: torch.cat([state[name], seen[name]], 1) for name in ("x", "starts")}
        documents = seen["starts"].cumsum(1)
        weights = (documents[:, :, None] == documents[:, None]).tril().to(x.dtype)
        means = weights @ seen["x"] / weights.sum(-1, keepdim=True)
        for leaf in tree_leaves(state):
            if leaf is not None:
                leaf.zero_()  # A mixer may write to the state that it is given.
        return means[:, -x.shape[1] :], {
            name: each if each is None else each.clone() for name, each in seen.items()
        }


def test_a_mixer_may_have_a_state_that_grows():
    decoder = small_model("grouped queries", mixers=["running_mean_of_all", "attention"])
    prompts = mixed_prompts()
    rows = text_model(decoder, 150).go_on(prompts, SAMPLING, range(len(prompts)), None, True)
    assert_is_of_plain_passes(decoder, rows)


def test_a_model_without_attention_shares_prompts_too():
    decoder, prompts = small_model("grouped queries", mixers=["min_gru"]), mixed_prompts()
    rows = text_model(decoder, 150).go_on(prompts, SAMPLING, range(len(prompts)), None, True)
    assert_is_of_plain_passes(decoder, rows)


def test_no_prompts_and_a_limit_of_zero_give_nothing():
    model = text_model(small_model("grouped queries"), 100)
    assert model.go_on([], SAMPLING, []) == []
    rows = model.go_on([[5], [6]], Sampling(), [0, 1], limits=[0, 2])
    assert [len(row.tokens) for row in rows] == [0, 2]


@bl.register_part("strided")
class Strided(bl.Attention):
    def forward(self, x, rotation, attend, borrowed):
        def transposed(*inputs):
            return attend(*(each.mT.contiguous().mT for each in inputs))

        return super().forward(x, rotation, transposed, borrowed)


@pytest.mark.parametrize("key_heads", [2, 4])
def test_an_attention_may_hand_over_tensors_with_any_strides(key_heads, monkeypatch):
    monkeypatch.setattr(continuous, "_KEYS_WORTH_A_TRUNK", 1)
    decoder = small_model("grouped queries", attention_part="strided", n_kv_heads=key_heads)
    rows = text_model(decoder, 4096).go_on([SHOTS] * 3, SAMPLING, range(3), None, True)
    assert_is_of_plain_passes(decoder, rows)


@pytest.mark.parametrize("kind", ["grouped queries", "soft-capping", "hybrid"])
def test_a_lone_row_on_a_gpu_takes_one_slot_more_than_its_budget(kind, monkeypatch):
    take_the_gpu_path(monkeypatch, "flash")
    slots, allocate = [], RangedRows._allocate

    def noting(cache, like):
        slots.append((stored := allocate(cache, like)).shape[1:3].numel())
        return stored

    monkeypatch.setattr(RangedRows, "_allocate", noting)
    decoder = small_model(kind)
    rows = text_model(decoder, 297).go_on([SHOTS * 12], SAMPLING, [0], None, True)
    assert set(slots) == {298}
    assert_is_of_plain_passes(decoder, rows)


def test_a_memory_keeps_no_states_of_old_turns_and_reads_again_if_a_text_goes_back_there():
    decoder = small_model("hybrid")
    model, prompts = text_model(decoder, 4096), [SHOTS]
    with model.remembering():
        for _ in range(5):
            [row] = model.go_on(prompts[-1:], SAMPLING, [0])
            prompts.append([*row.prompt, *row.tokens, 70, 71])
        nodes = [node for each in model._memories[0]._children.values() for node in each]
        assert len(nodes) > 5 and sum(bool(node.states) for node in nodes) <= 3
        assert_is_of_plain_passes(decoder, model.go_on([prompts[2]], SAMPLING, [0], None, True))


def test_a_chat_forgets_the_keys_of_weights_that_have_changed():
    decoder = small_model("grouped queries")
    model = TextModel(decoder, with_template(ByteTokenizer({}), "plain"), False, 1, 4096)
    chat = Conversation(model, Sampling(max_new_tokens=9), 0)
    chat.say("A long first question, whose keys are kept.")
    for weight in decoder.layers.parameters():
        weight.neg_()
    fresh = Conversation(model, chat.sampling, 0, messages=list(chat.messages))
    assert chat.say("And?") == fresh.say("And?")
