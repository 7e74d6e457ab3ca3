"""What keeps a GPU from compiling again changes nothing that is learned."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import bytelatent as bl
from bytelatent.train.rehearsal import rehearse
from tests.posttrain.runs import tiny


def trained_weights(config, change=lambda loop: None):
    with bl.Trainer(config) as trainer:
        change(trainer._loop)
        rows = [trainer.step() for _ in range(2)]
        return [row["loss"] for row in rows], trainer.model.state_dict()


@pytest.mark.parametrize("experiment", ["dpo", "minimax_m2_hellaswag", "block_diffusion"])
def test_a_rehearsal_runs_longer_rows_and_leaves_no_trace(experiment, tmp_path):
    lengths = []

    def add_rehearsal(loop):
        loop.rehearse = partial(rehearse, loop.executor, loop.objective, padding=8)
        loop.model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))

    expected = trained_weights(tiny(experiment, tmp_path / "plain"))
    actual = trained_weights(tiny(experiment, tmp_path / "rehearsed"), add_rehearsal)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert len(lengths) == 3 * 4  # microbatches: rehearsed, and of two updates
    assert lengths[:4] == [length + 8 for length in lengths[4:8]]


@pytest.mark.parametrize("experiment", ["simpo", "sft"])
def test_padding_short_rows_and_marking_lone_examples_keeps_the_loss(experiment, tmp_path):
    seen = []

    def pad_as_on_a_gpu(loop):
        collate = replace(loop.source.collate, shortest=100, always_has_segments=True)
        loop.source = replace(loop.source, collate=collate)
        loop.model.register_forward_pre_hook(
            lambda _, inputs, named: seen.append(named["segment_ids"].shape[1]), with_kwargs=True
        )

    expected, _ = trained_weights(tiny(experiment, tmp_path / "plain", "data.packing=false"))
    config = tiny(experiment, tmp_path / "padded", "data.packing=false")
    assert trained_weights(config, pad_as_on_a_gpu)[0] == pytest.approx(expected, abs=1e-5)
    assert set(seen) == {104}
