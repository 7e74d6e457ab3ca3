"""The options that save memory."""

import contextvars
import copy
import weakref
from functools import partial

import pytest
import torch

import bytelatent as bl
from bytelatent.parallel.offloading import offloaded
from tests.helpers import column, debug_config, fit, on_ranks, random_decoder
from tests.parallel.layouts import spelt


def calls_in_a_step(folder, layout):
    with (
        bl.Trainer(debug_config(folder, "data.batch_size=8", *spelt(layout))) as trainer,
        torch.profiler.profile() as profile,
    ):
        trainer.step()
    calls = {event.key: event.count for event in profile.key_averages()}
    return calls["aten::silu"], calls["aten::resolve_conj"]  # the second counts real matmuls


def test_only_what_is_chosen_is_recomputed(tmp_path):
    layouts = ["", "selective_activation_checkpointing=true", "full_activation_checkpointing=true"]
    layouts += ["recompute_layers=[1]", "recompute_operations=[matmul]"]
    plain, selective, full, one_layer, matmuls = (calls_in_a_step(tmp_path, x) for x in layouts)
    assert plain[0] < min(selective[0], full[0])
    assert plain[1] == selective[1] < full[1] == matmuls[1]
    assert [4 * (a - b) for a, b in zip(one_layer, plain, strict=True)] == [
        a - b for a, b in zip(full, plain, strict=True)
    ]


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_an_offloading_block_lets_go_of_its_activations(is_offloaded):
    module, storages = random_decoder().layers["0"].feed_forward, []
    module.down.register_forward_pre_hook(
        lambda _, inputs: storages.append(weakref.ref(inputs[0].untyped_storage()))
    )
    forward = type(module).forward
    output, _ = (offloaded(forward) if is_offloaded else forward)(module, torch.randn(2, 5, 32))
    assert (storages[0]() is None) == is_offloaded
    output.sum().backward()


@pytest.mark.parametrize(
    "layout", ["", "compile=true full_activation_checkpointing=true offload_activations=true"]
)
def test_wrapped_blocks_can_be_copied_and_leave_nothing_behind(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    tokens = torch.arange(8)[None]

    def logits(model):
        return model(tokens, tokens, lambda head, hidden: head.logits(hidden)).detach()

    with bl.Trainer(debug_config(tmp_path, "eval=none", *spelt(layout))) as trainer:
        trainer.step()
        snapshot = copy.deepcopy(trainer.model)
        before, variables = logits(snapshot), len(contextvars.copy_context())
        trainer.step()
        assert len(contextvars.copy_context()) == variables
        assert torch.equal(logits(snapshot), before)
        assert not torch.equal(logits(trainer.model), before)
    torch.compiler.reset()


def kept_dtypes(config):
    with bl.Trainer(config) as trainer:
        losses = [trainer.step()["loss"] for _ in range(10)]
        state = trainer._loop.optimizer.tensors()
        weight = trainer.model.layers["0"].attention.out.weight
        return losses, state["norm.weight.exp_avg_sq"].dtype, weight.grad.dtype, weight.dtype


def test_bf16_moments_and_gradients_train_nearly_alike_and_resume_exactly(finished_run, tmp_path):
    def config(name, *overrides):
        halves = ["optim.moments_dtype=bf16", "distributed.gradient_dtype=bf16", "eval=none"]
        return debug_config(tmp_path / name, *halves, *overrides)

    exact = column(finished_run.path)[:10]
    losses, *dtypes = kept_dtypes(config("one"))
    assert dtypes == [torch.bfloat16, torch.bfloat16, torch.float32]
    for rounded in (losses, on_ranks(2, kept_dtypes, config("two"))[0][0]):
        assert rounded != pytest.approx(exact, abs=1e-5)
        assert rounded == pytest.approx(exact, abs=0.02)
    for _ in range(2):
        fit(config("resumed", "stop.every_steps=5", "distributed.offload_optimizer=true"))
    assert column(tmp_path / "resumed") == losses


def test_norms_and_biases_can_be_spared_the_weight_decay(tmp_path):
    def weights(name, *overrides):
        settings = ["optim.warmup=0", "model.qkv_bias=true", *overrides]
        with bl.Trainer(debug_config(tmp_path / name, *settings)) as trainer:
            trainer.step()
            return trainer.model.state_dict()

    spared, decayed = weights("a", "optim.decay_vectors=false"), weights("b")
    without = weights("c", "optim.weight_decay=0")
    for name, weight in spared.items():
        assert torch.equal(weight, (decayed if weight.ndim > 1 else without)[name])
    assert not torch.equal(spared["norm.weight"], decayed["norm.weight"])
