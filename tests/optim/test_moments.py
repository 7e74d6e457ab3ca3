"""However the moments are bucketed or offloaded, an update gives the same bits."""

import pytest
import torch
from torch import nn

from bytelatent.core.roles import Role
from bytelatent.optim import moments
from bytelatent.optim.config import OptimConfig
from bytelatent.optim.optimizer import Optimizer


def state_after_updates(config, offload, gradient_dtype):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(9 + n, 10 + n) for n in range(5)))
    for linear in model:
        linear.roles = {"weight": Role("hidden")}
    optimizer = Optimizer(config, model, steps=10, offload=offload)
    for done in range(3):
        for parameter in model.parameters():
            parameter.grad_dtype = gradient_dtype
            parameter.grad = torch.randn_like(parameter, dtype=gradient_dtype)
        if done == 1:
            model[2].bias.grad = None  # in the middle of a bucket
        optimizer.update(done)
    state = optimizer.tensors()
    assert (state["2.bias.step"], state["3.bias.step"]) == (2, 3)
    assert all(tensor.any() for name, tensor in state.items() if "exp_avg" in name)
    return model.state_dict() | state


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize("gradient_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("dtype", "offload"), [("fp32", True), ("bf16", False), ("bf16", True)])
def test_buckets_change_no_bit(name, gradient_dtype, dtype, offload, monkeypatch):
    config = OptimConfig(name=name, moments_dtype=dtype, warmup=0, decay_vectors=False)
    monkeypatch.setattr(moments, "_WEIGHTS_IN_A_BUCKET", 1)  # each parameter by itself
    expected = state_after_updates(config, False, gradient_dtype)
    monkeypatch.setattr(moments, "_WEIGHTS_IN_A_BUCKET", 260)
    actual = state_after_updates(config, offload, gradient_dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
