"""Clipping is part of the update, and callbacks still find the clipped gradients."""

import pytest
import torch
from torch import nn

from bytelatent.core.roles import Role
from bytelatent.optim.config import OptimConfig
from bytelatent.optim.optimizer import Optimizer

CLIP = 0.5


def model_and_optimizer(gradient_dtype=torch.float32, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(9, 7), nn.Linear(7, 5))
    for parameter in model.parameters():
        parameter.grad_dtype = gradient_dtype
    config = OptimConfig(**({"clip": CLIP, "warmup": 0, "lr": 0.1} | settings))
    model[0].roles, model[1].roles = {"weight": Role("hidden")}, {"weight": Role("readout")}
    return model, Optimizer(config, model, steps=100)


def give_gradients(model, norm):
    """Returns them as one vector."""
    parameters = list(model.parameters())
    vector = torch.randn(sum(parameter.numel() for parameter in parameters))
    vector *= norm / vector.norm()
    pieces = vector.split([parameter.numel() for parameter in parameters])
    for parameter, piece in zip(parameters, pieces, strict=True):
        parameter.grad = piece.view_as(parameter).to(parameter.grad_dtype, copy=True)
    return gradients_of(model)


def gradients_of(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("norm", [0.25, 4.0])
@pytest.mark.parametrize("gradient_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "settings", [{}, {"name": "muon"}, {"moments_dtype": "bf16"}, {"spikes": {"factor": 5}}]
)
def test_an_update_leaves_the_gradients_clipped_once(settings, gradient_dtype, norm):
    model, optimizer = model_and_optimizer(gradient_dtype, **settings)
    given = give_gradients(model, norm)
    optimizer.update(0)
    torch.testing.assert_close(gradients_of(model), given * min(1, CLIP / norm))


def test_a_skipped_outlier_is_left_clipped_too():
    model, optimizer = model_and_optimizer(spikes={"factor": 5})
    for done in range(10):
        give_gradients(model, 1.0)
        optimizer.update(done)
    given = give_gradients(model, 100.0)
    assert optimizer.update(10)["skipped"] == 1
    torch.testing.assert_close(gradients_of(model), given * CLIP / 100)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_the_update_is_that_of_gradients_which_were_clipped_beforehand(name):
    def weights(clip):
        model, optimizer = model_and_optimizer(name=name, clip=clip)
        for done, norm in enumerate([4.0, 0.25, 30.0]):
            give_gradients(model, norm)
            if clip is None:
                nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.update(done)
        return model.state_dict()

    torch.testing.assert_close(weights(CLIP), weights(None))


def test_adamw_needs_no_pass_of_its_own_to_clip():
    model, optimizer = model_and_optimizer()
    give_gradients(model, 4.0)
    with torch.profiler.profile() as profile:
        optimizer.update(0)
    calls = {event.key for event in profile.key_averages()}
    assert "aten::_fused_adamw_" in calls
    assert not calls & {"aten::_foreach_mul_", "aten::_foreach_div_"}
