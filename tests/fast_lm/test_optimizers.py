"""Muon's options and the sparse Adagrad, against their formulas in float64."""

import math

import pytest
import torch

import bytelatent as bl
from bytelatent.optim.orthogonalizing import orthogonalized
from tests.helpers import debug_config

STEPS, LR = 6, 0.01
POLAR_EXPRESS = [
    (8.1565545, -22.4832929, 15.8787699),
    (4.0429299, -2.8089175, 0.5000178),
    (3.8916678, -2.7724842, 0.5060648),
    (3.2857537, -2.3681295, 0.4644902),
    (2.3465413, -1.7097828, 0.4232355),
]
SETTINGS = (
    f"eval=none steps={STEPS} optim.name=muon optim.lr={LR} optim.warmup=0 optim.scheduler=linear "
    "optim.lr_min_ratio=0 optim.muon={coefficients:polar_express,neuron_beta:0.9,"
    "cautious_decay:true,decay_schedule:cosine,momentum_start:0.5,momentum_warmup:3,"
    "momentum_end:0.7} optim.roles.hidden.weight_decay=5 optim.roles.readout.lr_ratio=0 "
    "optim.roles.embedding={optimizer:sparse_adagrad,lr_ratio:7,beta2:0.6,epsilon:1e-4}"
)


def muon_step(weight, gradient, state, done):
    """By way of the singular values, on which the iteration is a polynomial."""
    lr, decay = LR * (1 - done / STEPS), 5 * (1 + math.cos(math.pi * done / STEPS)) / 2
    momentum = 0.5 + 0.45 * min(1, done / 3)
    momentum += (0.7 - momentum) * done / STEPS
    state["mean"] = momentum * state.get("mean", 0) + (1 - momentum) * gradient
    direction = (1 - momentum) * gradient + momentum * state["mean"]

    left, values, right = torch.linalg.svd(direction, full_matrices=False)
    values = values / (1.01 * direction.norm())
    for a, b, c in POLAR_EXPRESS:
        values = a * values + b * values**3 + c * values**5
    update = left * values @ right

    rows, columns = weight.shape
    squares = update.square().mean(1 if rows >= columns else 0, keepdim=True)
    state["squares"] = 0.9 * state.get("squares", 0) + 0.1 * squares
    update = update / state["squares"].sqrt()
    update = update * math.sqrt(min(rows, columns)) / update.norm()
    # Where the update is nearly 0, rounding decides its sign, and with it the decay.
    is_clear = update.abs() > 1e-3
    decayed = decay * weight * (update * weight >= 0)
    return weight - lr * (0.2 * math.sqrt(max(rows, columns)) * update + decayed), is_clear


def adagrad_step(weight, gradient, state, done):
    lr, is_met, old = 7 * LR * (1 - done / STEPS), gradient != 0, state.get("squares", 0.0)
    state["squares"] = torch.where(is_met, 0.6 * old + gradient**2, old)
    update = gradient / (state["squares"].sqrt() + 1e-4) + 0.1 * weight * is_met
    assert 0 < is_met.any(1).sum() < len(weight)
    return weight - lr * update, torch.ones_like(is_met)


def test_each_role_moves_by_its_formula(tmp_path):
    rules = {
        "layers.0.feed_forward.up.weight": muon_step,
        "layers.1.feed_forward.down.weight": muon_step,
        "layers.1.attention.query.weight": muon_step,
        "embedding.weight": adagrad_step,
        "output.weight": lambda weight, *_: (weight, ...),
    }
    states = {name: {} for name in rules}
    with bl.Trainer(debug_config(tmp_path, *SETTINGS.split())) as trainer:
        ours = dict(trainer.model.named_parameters())
        for done in range(STEPS - 1):
            before = {name: ours[name].detach().double() for name in rules}
            trainer.step()
            for name, rule in rules.items():
                expected, where = rule(before[name], ours[name].grad.double(), states[name], done)
                found = ours[name].detach().double()
                torch.testing.assert_close(found[where], expected[where], rtol=0, atol=2e-5)


@pytest.mark.parametrize(("iterations", "lowest", "highest"), [(3, 0.8, 1.2), (8, 0.999, 1.001)])
def test_any_number_of_iterations_brings_the_singular_values_near_one(iterations, lowest, highest):
    matrices = torch.randn(3, 16, 64, generator=torch.Generator().manual_seed(0))
    values = torch.linalg.svdvals(orthogonalized(matrices, iterations, "polar_express"))
    assert lowest < values.min() <= values.max() < highest


def test_a_skipped_update_changes_nothing(tmp_path):
    with bl.Trainer(debug_config(tmp_path, *SETTINGS.split())) as trainer:
        trainer.step()
        before = {n: t.clone() for n, t in trainer._loop.tensors().items() if "guard" not in n}
        trainer.model.norm.weight.register_hook(lambda gradient: gradient * torch.nan)
        assert trainer.step()["skipped"] == 1
        assert all(torch.equal(trainer._loop.tensors()[name], t) for name, t in before.items())


@pytest.mark.parametrize("coefficients", ["jordan", "polar_express"])
@pytest.mark.parametrize("shape", [(3, 32, 128), (128, 32)])
def test_iterating_on_the_gram_matrix_gives_the_same_for_a_low_rank_too(coefficients, shape):
    generator = torch.Generator().manual_seed(0)
    left = torch.randn(*shape[:-1], 8, generator=generator) * torch.logspace(0, -3, 8)
    matrices = left @ torch.randn(8, shape[-1], generator=generator)
    expected = orthogonalized(matrices.double(), 3, coefficients).float()
    torch.testing.assert_close(
        orthogonalized(matrices, 3, coefficients), expected, atol=1e-5, rtol=0
    )
