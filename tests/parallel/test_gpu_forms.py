"""What a GPU does differently in a split pass, with its values checked over gloo."""

import pytest
import torch

import bytelatent as bl
from bytelatent.core.errors import UserError
from bytelatent.models.ops import chunked
from bytelatent.models.ops.cross_entropy import loss_for_compiler
from bytelatent.models.ops.fused.fusion import Fusion
from bytelatent.objectives.next_token import NextToken
from bytelatent.parallel.fusing import fuse_block
from tests.helpers import losses_and_gradients, on_ranks
from tests.parallel.layouts import config_of, one_process, starve

ONCE_AN_UPDATE = "reshard_after_forward=false reduce_each_microbatch=false"


def as_on_a_gpu(model):
    starve(model)
    chunked.ALIGNMENT["cpu"] = chunked.ALIGNMENT["cuda"]
    model.loss_kernel = loss_for_compiler
    for block in model.blocks.values():
        fuse_block(block, Fusion(joins_projections=True))


def train_each(configs):
    return [losses_and_gradients(config, before=as_on_a_gpu) for config in configs]


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (2, [("gemma2", "tp_size=2"), ("qwen2", "tp_size=2"), ("minimax", "ep_size=2")]),
        pytest.param(
            4, [("llama", "tp_size=2"), ("deepseek", "ep_size=2")], marks=pytest.mark.slow
        ),
    ],
)
def test_joined_projections_and_a_padded_vocabulary_match_one_process(ranks, cases, tmp_path):
    configs = [
        config_of(tmp_path / model, model, f"{layout} {ONCE_AN_UPDATE}") for model, layout in cases
    ]
    outcomes = on_ranks(ranks, train_each, configs)[0]
    for (model, _), (losses, gradients) in zip(cases, outcomes, strict=True):
        torch.testing.assert_close(losses, one_process(model)[0], rtol=0, atol=1e-4)
        torch.testing.assert_close(gradients, one_process(model)[1], rtol=0, atol=1e-5)


class FailingInTheSecondMicrobatch(NextToken):
    calls = 0

    def sums(self, batch, head, hidden):
        self.calls += 1
        if self.calls == 2:
            raise ValueError("a slip in a notebook")
        return super().sums(batch, head, hidden)


def step_after_an_error(config):
    with bl.Trainer(config, objective=FailingInTheSecondMicrobatch()) as trainer:
        with pytest.raises(ValueError, match="a slip"):
            trainer.step()
        with pytest.raises(UserError) as refusal:
            trainer.step()
    return str(refusal.value)


def test_gradients_that_an_error_left_unreduced_never_join_the_next_update(tmp_path):
    config = config_of(tmp_path, "llama", f"{ONCE_AN_UPDATE} data.batch_size=2")
    assert all("would count twice" in each for each in on_ranks(2, step_after_an_error, config))
