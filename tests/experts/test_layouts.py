"""Expert parallelism against one process: every gradient, and ten steps' losses and loads."""

from itertools import product

import pytest
import torch

import bytelatent as bl
from tests.helpers import column, fit, on_ranks
from tests.parallel.layouts import WITH_EXPERTS, assert_all_match_one_process, one_process, spelt
from tests.parallel.test_moving import assert_halves_match_the_whole, figures, fit_each
from tests.posttrain.runs import tiny

slow = pytest.mark.slow
EP, FULL = "ep_size=2", "full_activation_checkpointing=true"
SELECTIVE = "selective_activation_checkpointing=true"


def test_routers_have_gradients_and_the_starved_experts_have_none():
    for model in WITH_EXPERTS:
        assert one_process(model)[1]["layers.1.feed_forward.router.weight"].abs().max() > 1e-4
    by_expert = one_process("starved")[1]["layers.0.feed_forward.experts.up.weight"].flatten(1)
    assert by_expert.any(1).tolist() == [False, True, False, False]


def test_two_expert_ranks(tmp_path):
    cases = [(model, f"{EP} data.batch_size=4") for model in WITH_EXPERTS]
    cases += [("starved", f"{EP} {SELECTIVE}")]
    assert_all_match_one_process(2, cases, tmp_path)


@slow
def test_every_other_axis_alone(tmp_path):
    axes = ["dp_replicate=1", "tp_size=2", "pp_size=2", "cp_size=2", "cp_size=2 ulysses_size=1"]
    axes += [
        f"{EP} cp_size=2",
        f"{EP} fsdp_type=no_shard offload_activations=true",
        f"{EP} {FULL} data.batch_size=2",
    ]
    assert_all_match_one_process(2, list(product(["minimax", "deepseek"], axes)), tmp_path)


@slow
@pytest.mark.parametrize("model", WITH_EXPERTS)
def test_four_ranks(model, tmp_path):
    layouts = ["ep_size=4", EP, f"{EP} tp_size=2", f"{EP} pp_size=2 layers_per_stage=1"]
    layouts += {
        "minimax": [f"{EP} dp_replicate=2 {SELECTIVE}", f"{EP} pp_size=2 pp_schedule=zero_bubble"],
        "deepseek": [f"ep_size=4 cp_size=2 ulysses_size=1 {FULL}"],
        "starved": [f"{EP} pp_size=2 {FULL}", f"{EP} fsdp_type=no_shard"],
    }[model]
    assert_all_match_one_process(4, list(product([model], layouts)), tmp_path)


@slow
def test_a_pipeline_stage_may_have_no_experts(tmp_path):
    model = "deepseek model.n_layers=2"  # Its first layer is dense.
    assert_all_match_one_process(4, [(model, f"{EP} pp_size=2")], tmp_path)


@slow
@pytest.mark.exhaustive
def test_experts_cut_three_ways(tmp_path):
    assert_all_match_one_process(8, [("deepseek", f"{EP} tp_size=2")], tmp_path)


@slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        pytest.param("deepseek", SELECTIVE, marks=pytest.mark.exhaustive),
        ("minimax", f"{EP} {FULL}"),
    ],
)
def test_compiled(model, layout, tmp_path):
    assert_all_match_one_process(2, [(model, f"{layout} compile=true")], tmp_path)


@slow
def test_the_tiny_minimax_job_moves_between_layouts(tmp_path):
    def config(name, layout=""):
        settings = "steps=8 checkpoint.eval.every=2 eval.validation.max_steps=3 data.batch_size=1"
        return tiny("minimax_m2_hellaswag", tmp_path / name, settings, *spelt(layout))

    stop = "stop.every_steps=2"
    fit(config("unbroken"))
    pipelined = f"{EP} pp_size=2 layers_per_stage=1 eval.generator.ep_size=4"
    on_ranks(4, fit_each, [config("moved", f"{stop} {each}") for each in (pipelined, "ep_size=4")])
    fit(config("moved", stop))
    on_ranks(4, fit, config("moved", f"{EP} tp_size=2 eval.generator.ep_size=2"))
    for name in ("loss", "experts/max_load"):
        expected = pytest.approx(column(tmp_path / "unbroken", name), abs=1e-4)
        assert column(tmp_path / "moved", name) == expected
    assert figures(tmp_path / "moved") == pytest.approx(figures(tmp_path / "unbroken"), abs=1e-4)
    assert column(tmp_path / "moved")[-1] < column(tmp_path / "moved")[0] - 1
    moved, unbroken = (bl.load(tmp_path / name)._decoder for name in ("moved", "unbroken"))
    torch.testing.assert_close(list(moved.buffers()), list(unbroken.buffers()), rtol=0, atol=0)
    assert all(bias.any() for bias in moved.buffers())


def test_split_experts_give_the_same_logits_and_text(tmp_path):
    layouts = [{"ep_size": 2}, {"tp_size": 2}, {"ep_size": 2, "fsdp_type": "full_shard"}]
    assert_halves_match_the_whole(["minimax_m2", "deepseek_v3"], layouts, 0.8, tmp_path)
