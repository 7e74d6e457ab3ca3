"""Every layout against one plain process."""

from dataclasses import replace

import pytest
import torch

import bytelatent as bl
from bytelatent.objectives.next_token import NextToken
from tests.helpers import (
    assert_same_training,
    debug_config,
    losses_and_gradients,
    on_ranks,
    whole,
    write_jsonl,
)

SELECTIVE = "distributed.selective_activation_checkpointing=true"
FULL = "distributed.full_activation_checkpointing=true"
KEEP_WEIGHTS = "distributed.reshard_after_forward=false"
HOLD_GRADIENTS = "distributed.reduce_each_microbatch=false"
COMPILE = "distributed.compile=true"


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, []),
        (2, []),
        (4, []),
        (2, [KEEP_WEIGHTS, HOLD_GRADIENTS]),
        (2, [HOLD_GRADIENTS, "model.weight_tying=true"]),
        (4, [KEEP_WEIGHTS, HOLD_GRADIENTS, "distributed.dp_replicate=2", "data.batch_size=1"]),
        (2, ["distributed.fsdp_type=no_shard"]),
        (2, [FULL, "model.weight_tying=true", "model.vocab_size=261", "model.ffn_dim=37"]),
        (0, [SELECTIVE, "data.batch_size=8"]),
        (0, [COMPILE]),
        pytest.param(2, [COMPILE], marks=pytest.mark.slow),
        pytest.param(4, [COMPILE, SELECTIVE], marks=pytest.mark.slow),
        pytest.param(2, [COMPILE, FULL, "model.sliding_window=9"], marks=pytest.mark.slow),
        # Square meshes would hide a wrong data rank.
        (6, ["distributed.dp_replicate=2", "data.global_batch_size=24"]),
        pytest.param(
            6, ["distributed.dp_replicate=3", "data.global_batch_size=24"], marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_losses_and_every_gradient_match_one_process(ranks, overrides, tmp_path):
    science = [each for each in overrides if each.startswith(("model.", "data.global"))]
    expected = losses_and_gradients(debug_config(tmp_path / "plain", "eval=none", *science))
    config = debug_config(tmp_path / "other", "eval=none", *overrides)
    actual = (
        on_ranks(ranks, losses_and_gradients, config)[0] if ranks else losses_and_gradients(config)
    )
    assert_same_training(actual, expected)


def local_share(config):
    parameters = list(bl.Trainer(config).model.parameters())
    return sum(p.to_local().numel() for p in parameters) / sum(p.numel() for p in parameters)


def shares_of_each_layout(folder):
    layouts = ["dp_replicate=1", "dp_replicate=2", "fsdp_type=no_shard"]
    return [local_share(debug_config(folder, f"distributed.{layout}")) for layout in layouts]


def test_each_rank_holds_only_its_shard(tmp_path):
    assert on_ranks(4, shares_of_each_layout, tmp_path) == [[0.25, 0.5, 1.0]] * 4


class Ragged(NextToken):
    def prepare(self, batch):
        labels = torch.tensor([0, 1, 9, 40])[batch.row_ids % 4]
        return replace(batch, loss_weights=(torch.arange(64) < labels[:, None]).float())


def ragged_gradients(config):
    with bl.Trainer(config, objective=Ragged()) as trainer:
        return trainer.step()["loss"], [whole(p.grad) for p in trainer.model.parameters()]


def test_ragged_rows_weigh_the_same_in_any_split(tmp_path):
    def config(rows):
        return debug_config(
            tmp_path / str(rows), "data.global_batch_size=4", f"data.batch_size={rows}"
        )

    expected = ragged_gradients(config(4))
    for actual in (ragged_gradients(config(1)), on_ranks(2, ragged_gradients, config(2))[0]):
        torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)


def bf16_run(config):
    with bl.Trainer(config) as trainer:
        seen = set()
        trainer.model.layers["1"].register_forward_hook(lambda *call: seen.add(call[2][0].dtype))
        losses = [trainer.step()["loss"] for _ in range(4)]
        state = [
            *trainer.model.parameters(),
            *(t for n, t in trainer._loop.optimizer.tensors().items() if "guard." not in n),
        ]
        return losses, seen, {tensor.dtype for tensor in state}


def test_bf16_computes_in_bf16_and_keeps_fp32_masters(tmp_path):
    config = debug_config(tmp_path, "distributed.model_dtype=bf16")
    exact = bf16_run(debug_config(tmp_path))[0]
    for losses, computed, kept in (bf16_run(config), on_ranks(2, bf16_run, config)[0]):
        assert (computed, kept) == ({torch.bfloat16}, {torch.float32})
        assert losses == pytest.approx(exact, abs=0.02)


def error_of_step(config, spoil):
    trainer = bl.Trainer(config)
    if torch.distributed.get_rank() == 1:
        [file] = trainer._loop.source._mixture.documents["a.jsonl"]._indexes
        file._entry._inputs = [spoil]
    with pytest.raises(bl.UserError) as error:
        trainer.fit()
    return str(error.value)


def test_one_ranks_read_error_ends_every_rank(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["some text"] * 9)
    config = debug_config(
        tmp_path / "run", f"data.root_dir='{tmp_path}'", "data.sources={a.jsonl:1}"
    )
    gone = tmp_path / "unmounted.jsonl"
    first, second = on_ranks(2, error_of_step, config, gone)
    assert first == second and first.startswith(f"Cannot read {gone} any more: No such file")
