"""The Triton kernels' values, on the CPU. test_fused.py runs these under TRITON_INTERPRET=1, which
must be set before Triton is imported. The interpreter is exact in fp32 only."""

import copy

import pytest
import torch

from bytelatent.models.ops.fused import trial
from bytelatent.models.ops.fused.fusion import Fusion
from bytelatent.parallel.fusing import fuse_block
from tests.helpers import logits_of, random_decoder

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter runs them one after the other, and each of these still gets several rows."""
    monkeypatch.setattr(trial.rms_norm, "_BACKWARD_PROGRAMS", 4)
    monkeypatch.setattr(trial.rope, "_BLOCK", 32)
    monkeypatch.setattr(trial.swiglu, "_BLOCK", 32)
    monkeypatch.setattr(trial, "_ITEMS", 1024)


def logits_and_gradients(model):
    tokens = torch.randint(260, (2, 25), generator=torch.Generator().manual_seed(0))
    positions = torch.arange(25) + torch.tensor([[0], [7]])
    logits = logits_of(model, tokens, positions)
    logits.logsumexp(-1).sum().backward()
    return logits, {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_fusing_changes_nothing(plain, kernels_called):
    calls = set()

    def spied(name):
        return lambda *inputs: (calls.add(name), trial.KERNELS[name](*inputs))[1]

    fused = copy.deepcopy(plain)
    for block in fused.blocks.values():
        fuse_block(block, Fusion(True, **{name: spied(name) for name in trial.KERNELS}))
    torch.testing.assert_close(
        logits_and_gradients(fused), logits_and_gradients(plain), rtol=1e-4, atol=1e-4
    )
    assert calls == set(kernels_called)


@pytest.mark.parametrize(
    ("settings", "unused"),
    [
        ({}, []),
        ({"dim": 36, "head_dim": 6, "n_kv_heads": 4, "ffn_dim": 37}, []),
        ({"qkv_bias": True, "ffn_bias": True, "norm_offset": True, "post_norms": True}, []),
        ({"qk_norm": "head", "activation": "gelu"}, ["split_and_rotate", "swiglu"]),
        ({"rope_fraction": 0.5, "depth_multiplier": 1.4}, ["split_and_rotate"]),
        ({"kv_share_factor": 2}, ["split_and_rotate"]),
    ],
    ids=str,
)
def test_a_fused_block_has_the_plain_ones_values_and_gradients(settings, unused):
    model = random_decoder(n_layers=2 if "kv_share_factor" in settings else 1, **settings)
    assert_fusing_changes_nothing(model, trial.KERNELS.keys() - set(unused))


def test_gains_and_gates_of_zero_still_get_their_gradients():
    """The backward kernels divide by both."""
    model = random_decoder(n_layers=1)
    [block] = model.blocks.values()
    block.attention_norm.weight.data[::2] = 0
    block.feed_forward_norm.weight.data[1::3] = 0
    block.feed_forward.gate.weight.data[::2] = 0
    block.feed_forward.gate.weight.data[1] *= 100  # Its sigmoid underflows.
    assert_fusing_changes_nothing(model, trial.KERNELS)


def test_each_kernel_passes_its_trial_and_a_wrong_one_fails(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    trials = trial.trials_for(random_decoder().config, 1, torch.float32, CPU)
    faults = {name: trial.find_fault(each, is_timed=False) for name, each in trials.items()}
    assert faults == dict.fromkeys(trial.KERNELS)

    right = trial.swiglu.swiglu
    monkeypatch.setattr(trial.swiglu, "swiglu", lambda x: 1.1 * right(x))
    assert "differ from the plain form's by 10.0%" in trial.find_fault(trials["swiglu"], False)
    monkeypatch.setattr(trial.swiglu, "swiglu", lambda x: right(x) * torch.nan)
    assert "differ" in trial.find_fault(trials["swiglu"], False)
