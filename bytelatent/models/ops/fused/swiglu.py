"""SwiGLU (https://arxiv.org/abs/2002.05202) on the output of one matmul for the gate and up.

The result h = g * sigmoid(g) * u overwrites u, which the backward pass can do without:

    dh/du = g * sigmoid(g)
    dh/dg = h * (1 / g + 1 - sigmoid(g))

So two tensors are kept instead of three, and none is formed again. Dividing by g loses nothing in
floating point, where h has the same relative precision however small it is.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _swiglu_forward(gate_and_up, tokens_numel, width_numel, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_inside = columns < width_numel
    at = token * 2 * width_numel + columns

    gate = tl.load(gate_and_up + at, is_inside).to(tl.float32)
    up = tl.load(gate_and_up + at + width_numel, is_inside).to(tl.float32)
    # A gate of exactly 0 would leave no trace of u. This one gives the same output.
    gate = tl.where(tl.abs(gate) < 1e-18, 1e-18, gate)
    tl.store(gate_and_up + at + width_numel, gate * tl.sigmoid(gate) * up, is_inside)


@triton.jit
def _swiglu_backward(
    hidden_grad, gate_and_hidden, gate_and_up_grad, tokens_numel, width_numel, BLOCK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_inside = columns < width_numel
    at = token * 2 * width_numel + columns

    incoming = tl.load(hidden_grad + token * width_numel + columns, is_inside).to(tl.float32)
    gate = tl.load(gate_and_hidden + at, is_inside).to(tl.float32)
    hidden = tl.load(gate_and_hidden + at + width_numel, is_inside).to(tl.float32)
    gate = tl.where(tl.abs(gate) < 1e-18, 1e-18, gate)
    sigmoid = tl.sigmoid(gate)
    gate_slope = hidden * (1.0 / gate + 1.0 - sigmoid)
    tl.store(gate_and_up_grad + at, incoming * gate_slope, is_inside)
    tl.store(gate_and_up_grad + at + width_numel, incoming * gate * sigmoid, is_inside)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor) -> Tensor:
        rows, length, both = gate_and_up.shape
        width = both // 2
        # The compiler leaves this copy out, since nothing else reads the matmul's output.
        gate_and_hidden = gate_and_up.clone()
        _swiglu_forward[(rows * length, -(-width // _BLOCK))](
            gate_and_hidden, rows * length, width, _BLOCK
        )
        ctx.save_for_backward(gate_and_hidden)
        return gate_and_hidden[..., width:]

    @staticmethod
    def backward(ctx: Any, hidden_grad: Tensor) -> Tensor:
        (gate_and_hidden,) = ctx.saved_tensors
        rows, length, width = hidden_grad.shape
        gate_and_up_grad = torch.empty_like(gate_and_hidden)
        _swiglu_backward[(rows * length, -(-width // _BLOCK))](
            hidden_grad.contiguous(),
            gate_and_hidden,
            gate_and_up_grad,
            rows * length,
            width,
            _BLOCK,
        )
        return gate_and_up_grad


def swiglu(gate_and_up: Tensor) -> Tensor:
    """[rows, length, 2 * width] -> [rows, length, width]."""
    return _SwiGlu.apply(gate_and_up.contiguous())
