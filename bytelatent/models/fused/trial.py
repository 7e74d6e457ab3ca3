"""Tries each Triton kernel against its plain form, on the GPU that is about to use it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.testing import do_bench

from bytelatent.models.config import ModelConfig
from bytelatent.models.fused import rms_norm, rope, swiglu
from bytelatent.models.positions import Rotation

logger = logging.getLogger(__name__)

# Field of `Fusion` -> its kernel.
KERNELS: dict[str, Callable[..., Any]] = {
    "add_and_norm": rms_norm.add_and_norm,
    "split_and_rotate": rope.split_and_rotate,
    "swiglu": swiglu.swiglu,
}

# So many items that a kernel's time is its memory's, and not that of its launch or of the cache.
_ITEMS = 2**26
# Of the norm of a difference, relative to the result's. Rounding to bf16 gives about 0.003.
_LARGEST_ERROR = {torch.bfloat16: 0.02, torch.float32: 0.002}
# A tie must not fall differently when the run resumes, and the kernels also save memory.
_SLOWEST_RATIO = 1.15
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
    """Why the fused form should give way, if it should."""
    try:
        trial = make_trial()
        fused = _with_gradients(torch.compile(trial.fused, dynamic=False), trial.inputs)
        plain = _with_gradients(torch.compile(trial.plain, dynamic=False), trial.inputs)
        error = largest_error(fused(), plain())
        if not error <= _LARGEST_ERROR[trial.inputs[0].dtype]:
            return f"its results differ from the plain form's by {error:.1%}"
        if is_timed and (ratio := _time(fused) / _time(plain)) > _SLOWEST_RATIO:
            return f"it takes {ratio:.2f} times as long as the plain form"
    except Exception as error:  # Triton may lack this GPU, or the GPU the registers.
        logger.debug("A fused kernel failed.", exc_info=True)
        return f"it does not run here ({type(error).__name__})"
    return None


def largest_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    errors = [
        (ours.float() - theirs.float()).norm() / theirs.float().norm()
        for ours, theirs in zip(found, expected, strict=True)
    ]
    return torch.stack(errors).max().item()


def _time(work: Callable[[], object]) -> float:
    return do_bench(work, return_mode="median")


def _with_gradients(form: Form, inputs: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
    """The outputs, and the inputs' gradients for the same random ones at the outputs."""
    generator = torch.Generator(inputs[0].device).manual_seed(1)
    incoming = [_random(generator, each.dtype, *each.shape).detach() for each in form(*inputs)]

    def run() -> list[Tensor]:
        outputs = form(*inputs)
        gradients = torch.autograd.grad(outputs, inputs, incoming)
        return [*(each.detach() for each in outputs), *gradients]

    return run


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
