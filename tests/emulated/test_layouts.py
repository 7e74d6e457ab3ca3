"""Every layout of the manual takes steady steps in bf16."""

import pytest

from tests.emulated.steady import assert_infers, assert_steady, later_updates, waits_for_routing
from tests.parallel.layouts import spelt

pytestmark = pytest.mark.emulated

DENSE = ["+experiment=large_lm", "model.n_layers=4", "model.n_kv_heads=2"]
EXPERTS = ["+experiment=minimax_m2_hellaswag", "model.n_layers=2", "distributed.pp_schedule=auto"]
SCHEDULES = ["gpipe", "1f1b", "interleaved_1f1b", "zero_bubble", "zero_bubble_v", "dual_pipe_v"]


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, ""),
        (4, ""),
        (4, "dp_replicate=2"),
        (4, "fsdp_type=no_shard"),
        (4, "tp_size=2"),
        (4, "cp_size=2"),
        (2, "cp_size=2 ulysses_size=1"),
        (8, "tp_size=2 pp_size=2 cp_size=2 ulysses_size=2 model.n_kv_heads=4"),
        (2, "selective_activation_checkpointing=true"),
        (2, "recompute_operations=[matmul,attention]"),
        (2, "full_activation_checkpointing=true recompute_layers=[0,1]"),
        (2, "offload_activations=true offload_optimizer=true"),
        (2, "gradient_dtype=bf16 optim.moments_dtype=bf16"),
        (1, "optim=muon"),
        (4, "optim=muon tp_size=2"),
        (2, "float8=tensorwise"),
        (2, "float8=rowwise"),
        (1, "lora.rank=8"),
        (4, "lora.rank=8 lora.dropout=0.1 tp_size=2"),
        (2, "lora.rank=8 lora.quantize=nf4 lora.block_size=16"),
        (2, "lora.rank=8 lora.local_layers=2"),
    ],
)
def test_a_dense_layout_neither_waits_nor_compiles(ranks, layout, tmp_path):
    settings = [each if each.startswith("optim=") else spelt(each)[0] for each in layout.split()]
    seen = later_updates(tmp_path, [*DENSE, *settings], ranks, updates=1)
    assert_steady(seen)
    assert ("flex" in seen.attention) == ("ulysses_size=1" in layout)


def test_asynchronous_tp_puts_sends_in_the_place_of_the_blocks_gathers(tmp_path):
    settings = [*DENSE, *spelt("tp_size=2 compile=true async_tp=true")]
    assert_steady(later_updates(tmp_path, settings, ranks=2, updates=1))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_pipeline_neither_waits_nor_compiles(schedule, rank, tmp_path):
    # With fewer layers, the rank at both ends of a V would hold only the embedding and the head.
    settings = [*DENSE, "model.n_layers=6", *spelt(f"pp_size=2 pp_schedule={schedule}")]
    assert_steady(later_updates(tmp_path, settings, ranks=2, rank=rank, updates=1))


@pytest.mark.parametrize(
    ("ranks", "layout", "passes_through_experts"),
    [
        (4, "ep_size=4", 2),
        (4, "ep_size=2", 2),
        (4, "ep_size=2 dp_replicate=2", 2),
        (4, "ep_size=2 fsdp_type=no_shard", 2),
        (8, "ep_size=2 tp_size=2", 2),
        (8, "ep_size=4 cp_size=2", 2),
        (4, "ep_size=2 pp_size=2", 2),  # one layer, and two microbatches
        (4, "ep_size=4 full_activation_checkpointing=true", 4),
        (4, "ep_size=4 lora.rank=8 lora.targets=[experts] model.routing.bias_rate=0", 2),
    ],
)
def test_split_experts_wait_only_for_their_routing(ranks, layout, passes_through_experts, tmp_path):
    seen = later_updates(tmp_path, [*EXPERTS, *spelt(layout)], ranks, updates=1)
    assert waits_for_routing(seen) == passes_through_experts
    assert_steady(seen, waits=passes_through_experts)


def test_the_emulated_experts_are_evenly_loaded(tmp_path):
    seen = later_updates(tmp_path, [*EXPERTS, "distributed.ep_size=4"], ranks=4, updates=1)
    sent = [event.amount for event in seen.collectives if event.name == "send"]
    # Each all-to-all is a send to each of the four ranks.
    exchanges = [sent[start : start + 4] for start in range(0, len(sent), 4)]
    assert exchanges and all(min(sizes) == max(sizes) > 0 for sizes in exchanges)


@pytest.mark.parametrize(
    ("model", "holding"),
    [(DENSE, {"tp_size": 2}), (DENSE, {"fsdp_type": "full_shard"}), (EXPERTS, {"ep_size": 2})],
)
def test_each_layout_for_inference_generates_and_scores(model, holding):
    assert_infers(model, ranks=2, **holding)
