"""What an update of the main job asks of an H100."""

from collections import Counter

import pytest
import torch

import bytelatent as bl
from bytelatent.commands.emulated_updates import count_run
from bytelatent.commands.planning import size_up
from bytelatent.models.head import VocabularyHead
from bytelatent.models.ops import chunked
from bytelatent.planning.config import PlanConfig
from tests.helpers import debug_config

pytestmark = pytest.mark.emulated
PARAMETERS = 1_809_946_624


def large_lm(*overrides):
    return bl.load_config(["+experiment=large_lm", "model.vocab_size=128256", *overrides])


def test_an_update_asks_less_than_torchtitans(gpu):
    """The bounds are torchtitan 0.3.0's best for each count, from scripts.bench.gpu_counts."""
    counts = count_run(large_lm("data.global_batch_size=32"), rank=0, ranks=8)
    assert counts.matmul_flops <= 152_093_381_885_952
    assert counts.other_bytes <= 0.9 * 141_460_911_308
    assert counts.launches <= 1021
    assert counts.collective_bytes <= 10_859_680_364
    assert counts.peak_bytes <= 34_034_085_888
    assert (counts.host_syncs, counts.compilations) == (0, 0)
    assert list(counts.attention) == ["cudnn"]


def test_eight_microbatches_share_one_gather_and_one_reduction(gpu):
    counts = count_run(large_lm(), rank=0, ranks=8)
    assert counts.bytes_by_collective["all_gather"] == 2 * PARAMETERS
    assert counts.bytes_by_collective["reduce_scatter"] == 4 * PARAMETERS
    assert counts.host_syncs == 0
    plan = size_up(large_lm(), PlanConfig(world_size=8))
    assert plan["memory_gib"] * 2**30 == pytest.approx(counts.peak_bytes, rel=0.1)


def collectives_of(gpu, folder, *overrides):
    settings = ["eval=none", "logging.freq=100", "data.load_async=false", "model.n_layers=3"]
    config = debug_config(folder, *settings, "model.attn_impl=sdpa", *overrides)
    with bl.Trainer(config) as trainer:
        trainer.step()
        with gpu.watch() as seen:
            trainer._loop.update()
    return [event.name for event in seen.collectives if event.name != "all_reduce"]


def test_the_head_is_reduced_before_the_blocks_and_the_keys_trade_memory_back(gpu, tmp_path):
    gpu.join(ranks=2)  # Each has two microbatches.
    units = 5  # The embedding, three blocks and the head.
    kept = collectives_of(gpu, tmp_path / "kept")
    assert kept == ["all_gather"] * units + ["reduce_scatter"] * units

    keys = "distributed={reshard_after_forward:true,reduce_each_microbatch:true}"
    freed = collectives_of(gpu, tmp_path / "freed", keys)
    assert Counter(freed) == {"all_gather": 2 * (units + 2), "reduce_scatter": 2 * units}


@pytest.mark.parametrize("use", ["cross_entropy", "log_probs", "judge"])
def test_an_odd_vocabulary_leaves_no_matmul_unaligned(use, gpu):
    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)

    head = VocabularyHead(empty(50_257, 64), empty(50_257), chunked.Vocabulary(50_257))
    inputs = [empty(601, 64), torch.zeros(601, dtype=torch.int64, device="cuda")]
    inputs += [torch.ones(601, device="cuda")] * (use == "cross_entropy")
    with gpu.watch() as seen:
        result = getattr(head, use)(*inputs)
        if use != "judge":
            result.sum().backward()
    large = [matmul.name for matmul in seen.matmuls if matmul.amount >= 2 * 601 * 64 * 50_257]
    assert large and not [name for name in large if name.endswith("unaligned")]
