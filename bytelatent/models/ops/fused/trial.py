"""Tries each Triton kernel against its plain form, on the GPU that is about to use it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bytelatent.models.config import ModelConfig
from bytelatent.models.ops import kernel_trial
from bytelatent.models.ops.fused import rms_norm, rope, swiglu
from bytelatent.models.positions import Rotation

# Field of `Fusion` -> its kernel.
KERNELS: dict[str, Callable[..., Any]] = {
    "add_and_norm": rms_norm.add_and_norm,
    "split_and_rotate": rope.split_and_rotate,
    "swiglu": swiglu.swiglu,
}

# So many items that a kernel's time is its memory's, and not that of its launch or of the cache.
_ITEMS = 2**26
# RoPE and SwiGLU work in place on a matmul's output. This one is too thin to weigh in the timing.
_THIN = 16

Form = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Trial:
    """Two forms of one function, and inputs for both."""

    fused: Form
    plain: Form
    inputs: Sequence[Tensor]


def find_fault(make_trial: Callable[[], Trial], is_timed: bool) -> str | None:
    """Why the fused form should give way, if it should. Both forms are compiled, as in a block."""
    trial = make_trial()
    generator = torch.Generator(trial.inputs[0].device).manual_seed(1)
    incoming = [
        _random(generator, output.dtype, *output.shape).detach()
        for output in trial.plain(*trial.inputs)
    ]

    def outputs_and_gradients(form: Form) -> list[Tensor]:
        outputs = form(*trial.inputs)
        gradients = torch.autograd.grad(outputs, trial.inputs, incoming)
        return [*(output.detach() for output in outputs), *gradients]

    return kernel_trial.find_fault(
        partial(outputs_and_gradients, torch.compile(trial.fused, dynamic=False)),
        partial(outputs_and_gradients, torch.compile(trial.plain, dynamic=False)),
        is_timed,
    )


def trials_for(
    config: ModelConfig, tensor_ranks: int, dtype: torch.dtype, device: torch.device
) -> dict[str, Callable[[], Trial]]:
    """For the kernels that this model can use, at its widths. The keys are those of `KERNELS`."""
    random = partial(_random, torch.Generator(device).manual_seed(0), dtype)
    trials: dict[str, Callable[[], Trial]] = {}
    if config.norm == "rms" and config.dim <= rms_norm.WIDEST:
        trials["add_and_norm"] = partial(_norm_trial, random, config.dim)
    if config.positions == "rope" and config.mla is None:
        heads = config.n_heads // tensor_ranks, config.kv_heads // tensor_ranks
        trials["split_and_rotate"] = partial(_rope_trial, random, *heads, config.head_width)
    if config.ffn_gated and config.activation == "silu":
        trials["swiglu"] = partial(_swiglu_trial, random, config.ffn_width // tensor_ranks)
    return trials


def _random(generator: torch.Generator, dtype: torch.dtype, *shape: int) -> Tensor:
    values = torch.randn(shape, generator=generator, dtype=dtype, device=generator.device)
    return values.requires_grad_()


def _norm_trial(random: Callable[..., Tensor], dim: int) -> Trial:
    """Both of a block's norms: the first has no branch to add."""

    def fused(x: Tensor, branch: Tensor, gain: Tensor) -> Sequence[Tensor]:
        x, first = rms_norm.add_and_norm(x, None, gain, 1e-5)
        return first, *rms_norm.add_and_norm(x, branch, gain, 1e-5)

    def plain(x: Tensor, branch: Tensor, gain: Tensor) -> Sequence[Tensor]:
        first = F.rms_norm(x, gain.shape, gain, 1e-5)
        x = x + branch
        return first, x, F.rms_norm(x, gain.shape, gain, 1e-5)

    tokens = _ITEMS // dim
    return Trial(fused, plain, [random(1, tokens, dim), random(1, tokens, dim), random(dim)])


def _rope_trial(
    random: Callable[..., Tensor], query_heads: int, kv_heads: int, head_width: int
) -> Trial:
    heads = [query_heads, kv_heads, kv_heads]
    width = sum(heads) * head_width
    tokens = _ITEMS // width
    angles = random(1, tokens, 1, head_width // 2).detach().float()
    rotation = Rotation(angles.cos(), angles.sin())

    def fused(x: Tensor, weight: Tensor) -> Sequence[Tensor]:
        return rope.split_and_rotate(F.linear(x, weight), *rotation, query_heads)

    def plain(x: Tensor, weight: Tensor) -> Sequence[Tensor]:
        query, key, value = F.linear(x, weight).unflatten(-1, (-1, head_width)).split(heads, 2)
        return rotation.apply(query), rotation.apply(key), value

    return Trial(fused, plain, [random(1, tokens, _THIN), random(width, _THIN)])


def _swiglu_trial(random: Callable[..., Tensor], width: int) -> Trial:
    def fused(x: Tensor, weight: Tensor) -> Sequence[Tensor]:
        return [swiglu.swiglu(F.linear(x, weight))]

    def plain(x: Tensor, weight: Tensor) -> Sequence[Tensor]:
        gate, up = F.linear(x, weight).chunk(2, -1)
        return [F.silu(gate) * up]

    return Trial(fused, plain, [random(1, _ITEMS // width, _THIN), random(2 * width, _THIN)])
