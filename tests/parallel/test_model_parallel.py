"""Tensor, pipeline and context parallelism against one process: every gradient, and ten losses."""

from itertools import product

import pytest

from tests.parallel.layouts import MODELS, assert_all_match_one_process, one_process

slow = pytest.mark.slow
LLAMA_AND_BLOOM = ["llama", "tied_llama", "bloom", "untied_bloom"]
TP, PP = "tp_size=2", "pp_size=2"
ULYSSES, RING = "cp_size=2 ulysses_size=2", "cp_size=2 ulysses_size=1"
FULL, SELECTIVE = "full_activation_checkpointing=true", "selective_activation_checkpointing=true"
LOOPED = ["interleaved_1f1b", "zero_bubble", "zero_bubble_v", "dual_pipe_v"]
ONE_ROW = "data.batch_size=1"


def test_the_gradients_that_are_compared_are_far_above_the_tolerance():
    for model in LLAMA_AND_BLOOM:
        # A softmax ignores what is added to every key, so that bias has no gradient.
        gradients = [g for name, g in one_process(model)[1].items() if "key.bias" not in name]
        assert min(gradient.abs().max() for gradient in gradients) > 1e-4


@pytest.mark.parametrize("axis", [TP, PP, ULYSSES, RING])
def test_each_axis_alone(axis, tmp_path):
    assert_all_match_one_process(2, list(product(LLAMA_AND_BLOOM, [axis])), tmp_path)


@slow
@pytest.mark.parametrize("axis", [TP, RING])
def test_every_other_family(axis, tmp_path):
    others = [model for model in MODELS if model not in LLAMA_AND_BLOOM]
    assert_all_match_one_process(2, list(product(others, [axis])), tmp_path)


def test_every_schedule_and_way_to_cut_stages(tmp_path):
    cases = [("bloom", f"{PP} pp_schedule={name}") for name in ["gpipe", *LOOPED]]
    cases += [
        ("llama", f"{PP} layers_per_stage=1"),
        ("llama", f"{PP} pp_schedule=zero_bubble stage_layers=[1,3]"),
        ("shared_keys", f"{PP} stage_layers=[1,3]"),  # between a lender of keys and its borrower
        ("shared_keys", f"{PP} pp_schedule=zero_bubble stage_layers=[1,2,1,0]"),
        ("gpt2", f"{PP} stage_layers=[0,4] data.batch_size=8"),
    ]
    assert_all_match_one_process(2, cases, tmp_path)


@slow
def test_each_pair_of_axes(tmp_path):
    # On four ranks, an axis of two is paired with FSDP.
    pairs = [TP, PP, ULYSSES, RING, "cp_size=4 ulysses_size=2", f"{TP} {PP}"]
    pairs += [f"{axis} {context}" for axis in (TP, PP) for context in (ULYSSES, RING)]
    rows = {False: 8, True: 4}
    pairs = [f"{pair} data.batch_size={2 if pair == PP else rows[PP in pair]}" for pair in pairs]
    cases = list(product(["bloom", "llama"], pairs))
    assert_all_match_one_process(4, cases, tmp_path)


@slow
@pytest.mark.exhaustive
def test_longer_axes_and_every_schedule_under_fsdp(tmp_path):
    cases = [("bloom", f"{PP} pp_schedule={name} {ONE_ROW}") for name in LOOPED]
    cases += [
        ("tied_llama", "pp_size=4"),
        ("tied_llama", f"{TP} {PP} pp_schedule=zero_bubble"),
        ("untied_bloom", "tp_size=4"),
        ("gemma2", "cp_size=4 ulysses_size=1"),
        ("tied_llama", "cp_size=4 ulysses_size=4"),  # more ranks than key heads
        ("tied_llama", f"{TP} fsdp_type=no_shard"),
        ("untied_bloom", f"{RING} dp_replicate=2"),
    ]
    assert_all_match_one_process(4, cases, tmp_path)


@slow
def test_three_axes_on_eight_ranks(tmp_path):
    cases = [(model, f"{TP} {PP}") for model in LLAMA_AND_BLOOM]
    cases += [("bloom", f"{TP} {PP} {RING} {FULL} data.batch_size=4")]
    assert_all_match_one_process(8, cases, tmp_path)


def test_recomputation_and_offloading_under_each_axis(tmp_path):
    offloads = "offload_activations=true offload_optimizer=true"
    layouts = [
        f"{TP} {SELECTIVE} {offloads} data.batch_size=4",
        f"{PP} pp_schedule=zero_bubble recompute_layers=[0,2] {offloads}",
        f"{RING} recompute_operations=[matmul]",
        f"{ULYSSES} {FULL} {offloads}",
    ]
    assert_all_match_one_process(2, list(product(["tied_llama"], layouts)), tmp_path)


@slow
@pytest.mark.parametrize(
    ("ranks", "model", "layout"),
    [
        pytest.param(4, "bloom", TP, marks=pytest.mark.exhaustive),
        (4, "tied_llama", f"{PP} pp_schedule=dual_pipe_v {ONE_ROW} offload_activations=true"),
        pytest.param(4, "llama", f"cp_size=4 ulysses_size=2 {FULL}", marks=pytest.mark.exhaustive),
        (4, "tied_llama", f"{TP} {ULYSSES} {SELECTIVE}"),
    ],
)
def test_compiled(ranks, model, layout, tmp_path):
    assert_all_match_one_process(ranks, [(model, f"{layout} compile=true")], tmp_path)
