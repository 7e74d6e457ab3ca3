"""What the optimizer asks of the GPU."""

import pytest
import torch
from torch import nn

from bytelatent.emulation.counts import count_update
from bytelatent.optim.config import OptimConfig
from bytelatent.optim.optimizer import Optimizer

pytestmark = pytest.mark.emulated

# One rank of eight has these shards of large_lm's parameters.
BLOCK = [(256, 2048)] * 4 + [(704, 2048)] * 3 + [(256,)] * 2
SHARDS = [(16032, 2048)] * 2 + 25 * BLOCK + [(256,)]


def counts_of_an_update(shapes, gradient_dtype=torch.float32, offload=False, **settings):
    model = nn.ParameterList(torch.empty(shape, device="cuda") for shape in shapes)
    for parameter in model:
        parameter.grad_dtype = gradient_dtype
        parameter.grad = torch.empty_like(parameter, dtype=gradient_dtype)
    optimizer = Optimizer(OptimConfig(**settings), model, steps=10, offload=offload)
    return count_update(lambda: optimizer.update(0))


def test_clipping_the_guard_and_adamw_take_few_launches_and_no_spare_pass(gpu):
    counts = counts_of_an_update(SHARDS)
    one_pass = 4 * sum(torch.Size(shape).numel() for shape in SHARDS)
    assert counts.launches < 60
    assert counts.host_syncs == 0
    # The norm reads the gradients. AdamW reads and writes them, the weights and both moments.
    assert counts.other_bytes < 9.01 * one_pass


@pytest.mark.parametrize(
    "settings",
    [{"offload": True}, {"moments_dtype": "bf16"}, {"gradient_dtype": torch.bfloat16}],
    ids=str,
)
def test_small_parameters_share_their_launches(settings, gpu):
    counts = counts_of_an_update([(64, 64)] * 200, **settings)
    assert counts.launches < 60
    assert counts.host_syncs == 0
