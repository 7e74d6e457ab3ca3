"""The residual addition and RMSNorm (https://arxiv.org/abs/1910.07467), in one kernel each way.

The backward pass divides the norm's output by the gain to get the normalised input back. The next
matmul keeps that output anyway, so the stream need not be kept, nor the output formed again.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

WIDEST = 16_384  # A row must fit in one program's registers.
# In the backward pass each program sums the gain's gradient over its own rows, without atomics.
_BACKWARD_PROGRAMS = 512
_SUMMED_COLUMNS = 16  # By each program that then adds those sums up.


@triton.jit
def _rms_norm_forward(
    x,
    gain,
    normed,
    inverse_rms,
    rows_numel,
    width_numel,
    branch,
    total,
    EPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    is_inside = columns < width_numel
    at = row * width_numel + columns

    values = tl.load(x + at, is_inside, 0.0).to(tl.float32)
    if branch is not None:
        values += tl.load(branch + at, is_inside, 0.0).to(tl.float32)
        tl.store(total + at, values, is_inside)

    gains = tl.load(gain + columns, is_inside, 1.0).to(tl.float32)
    # A gain of exactly 0 could not be divided out again. This one gives the same output.
    gains = tl.where(tl.abs(gains) < 1e-18, 1e-18, gains)
    scale = tl.rsqrt(tl.sum(values * values) / width_numel + EPS)
    tl.store(normed + at, values * scale * gains, is_inside)
    tl.store(inverse_rms + row, scale)


@triton.jit
def _rms_norm_backward(
    stream_grad,
    normed_grad,
    normed,
    gain,
    inverse_rms,
    x_grad,
    gain_grads,
    rows_numel,
    width_numel,
    PROGRAMS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    is_inside = columns < width_numel
    gains = tl.load(gain + columns, is_inside, 1.0).to(tl.float32)
    gains = tl.where(tl.abs(gains) < 1e-18, 1e-18, gains)
    inverse_gains = 1.0 / gains

    gain_grad = tl.zeros([BLOCK], tl.float32)
    row = program
    while row < rows_numel:
        at = row * width_numel + columns
        incoming = tl.load(normed_grad + at, is_inside, 0.0).to(tl.float32)
        output = tl.load(normed + at, is_inside, 0.0).to(tl.float32)
        around = tl.load(stream_grad + at, is_inside, 0.0).to(tl.float32)
        scale = tl.load(inverse_rms + row)

        unit = output * inverse_gains  # The input, scaled to a root mean square of 1.
        along_input = tl.sum(incoming * output) / width_numel
        through = scale * (incoming * gains - unit * along_input)
        tl.store(x_grad + at, around + through, is_inside)
        gain_grad += incoming * unit
        row += PROGRAMS
    tl.store(gain_grads + program * width_numel + columns, gain_grad, is_inside)


@triton.jit
def _rms_norm_gain_grad(
    gain_grads, gain_grad, terms_numel, width_numel, TERMS: tl.constexpr, BLOCK: tl.constexpr
):
    """The sum of the backward programs' terms, for which the compiler would take two launches."""
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_inside = columns < width_numel
    at = tl.arange(0, TERMS)[:, None] * width_numel + columns[None, :]
    terms = tl.load(gain_grads + at, is_inside[None, :], 0.0)
    tl.store(gain_grad + columns, tl.sum(terms, axis=0), is_inside)


def _block_and_warps(width: int) -> tuple[int, int]:
    """A thread gets 8 items, or 16 bytes, as far as a program can have that many threads."""
    block = 16
    while block < width:
        block *= 2
    return block, min(max(block // 256, 1), 16)


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor | None, gain: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        width = gain.shape[0]
        rows = x.numel() // width
        normed = torch.empty_like(x)
        stream = None if branch is None else torch.empty_like(x)
        inverse_rms = x.new_empty(rows, dtype=torch.float32)
        block, warps = _block_and_warps(width)
        _rms_norm_forward[(rows,)](
            x, gain, normed, inverse_rms, rows, width, branch, stream, eps, block, num_warps=warps
        )
        ctx.save_for_backward(normed, gain, inverse_rms)
        ctx.has_branch = branch is not None
        # The stream is an output even if it is unchanged, so that the gradient which goes around
        # the norm comes here too, and is added in the same kernel.
        return x.view_as(x) if stream is None else stream, normed

    @staticmethod
    def backward(
        ctx: Any, stream_grad: Tensor, normed_grad: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor, None]:
        normed, gain, inverse_rms = ctx.saved_tensors
        rows, width = inverse_rms.shape[0], gain.shape[0]
        x_grad = torch.empty_like(normed)
        gain_grads = gain.new_empty(_BACKWARD_PROGRAMS, width, dtype=torch.float32)
        block, warps = _block_and_warps(width)
        _rms_norm_backward[(_BACKWARD_PROGRAMS,)](
            stream_grad.contiguous(),
            normed_grad.contiguous(),
            normed,
            gain,
            inverse_rms,
            x_grad,
            gain_grads,
            rows,
            width,
            _BACKWARD_PROGRAMS,
            block,
            num_warps=warps,
        )
        gain_grad = torch.empty_like(gain)
        _rms_norm_gain_grad[(-(-width // _SUMMED_COLUMNS),)](
            gain_grads, gain_grad, _BACKWARD_PROGRAMS, width, _BACKWARD_PROGRAMS, _SUMMED_COLUMNS
        )
        return x_grad, x_grad if ctx.has_branch else None, gain_grad, None


def add_and_norm(
    x: Tensor, branch: Tensor | None, gain: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """`x + branch` and its norm, all [rows, length, dim]."""
    branch = None if branch is None else branch.contiguous()
    return _AddAndNorm.apply(x.contiguous(), branch, gain, eps)
