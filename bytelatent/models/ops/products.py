"""The three matmuls of a linear layer, by the fastest library for them.

On AMD's CPUs with AVX-512, torch's BLAS runs at half the speed of oneDNN, which it ships too.
The choice is a rule rather than a timing, so that a resume rounds as the run did.
"""

from functools import reduce
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_CPU_INFO = Path("/proc/cpuinfo")
ONEDNN_IS_FASTER = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and _CPU_INFO.exists()
    and "AuthenticAMD" in _CPU_INFO.read_text()
)
_FEWEST_WEIGHTS, _FEWEST_ROWS = 2**15, 64  # below which a call costs more than it gains
_MOST_WEIGHTS, _SLAB = 2**25, 2048  # oneDNN copies its operands, so a larger one goes in slabs


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    if not suits_onednn(x, weight, weights=weight.numel()):
        return F.linear(x, weight, bias)
    y = _linear(x, weight)
    return y if bias is None else y + bias


def outer(gradient: Tensor, x: Tensor, total: Tensor | None = None) -> Tensor:
    """[n, out] and [n, in] -> the weight's gradient [out, in] in fp32, added to any `total`."""
    shape = torch.Size([gradient.shape[1], x.shape[1]])
    if not suits_onednn(gradient, x, weights=shape.numel()):
        if total is not None and x.dtype == total.dtype:
            return total.addmm_(gradient.T, x)
        if x.is_cuda and x.dtype != torch.float32:
            # cuBLAS sums in fp32 anyway, and adds to the total as it writes its result.
            if total is None:
                return torch.mm(gradient.T, x, out_dtype=torch.float32)
            return torch.addmm(total, gradient.T, x, out_dtype=torch.float32, out=total)
        product = gradient.T @ x
    elif shape.numel() > _MOST_WEIGHTS:
        total = x.new_zeros(shape) if total is None else total
        for rows, slab in zip(total.split(_SLAB), gradient.split(_SLAB, 1), strict=True):
            rows += _outer(slab, x)
        return total
    else:
        product = _outer(gradient, x)
    return product.float() if total is None else total.add_(product)


def suits_onednn(left: Tensor, right: Tensor, weights: int) -> bool:
    """By nothing that varies from batch to batch, so it costs no recompilation."""
    is_fp32 = left.dtype == right.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return ONEDNN_IS_FASTER and left.is_cpu and is_fp32 and weights >= _FEWEST_WEIGHTS


def suits_onednn_in_one_piece(x: Tensor, weight: Tensor) -> bool:
    return suits_onednn(x, weight, weight.numel()) and weight.numel() <= _MOST_WEIGHTS


@torch.library.custom_op("bytelatent::linear", mutates_args=())
def _linear(x: Tensor, weight: Tensor) -> Tensor:
    if x.shape[:-1].numel() < _FEWEST_ROWS:
        return F.linear(x, weight)
    if weight.numel() <= _MOST_WEIGHTS:
        return onednn_linear(x, weight)
    if len(weight) < weight.shape[1]:
        terms = map(onednn_linear, x.split(_SLAB, -1), weight.split(_SLAB, 1))
        return reduce(Tensor.add_, terms)
    y = x.new_empty(*x.shape[:-1], len(weight))
    for columns, slab in zip(y.split(_SLAB, -1), weight.split(_SLAB), strict=True):
        columns.copy_(onednn_linear(x, slab))
    return y


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """It has no gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


@torch.library.custom_op("bytelatent::outer", mutates_args=())
def _outer(gradient: Tensor, x: Tensor) -> Tensor:
    if len(x) < _FEWEST_ROWS:
        return gradient.T @ x
    operands = (each.contiguous().to_mkldnn() for each in (gradient, x))
    like_weight = x.new_empty(()).expand(gradient.shape[1], x.shape[1])
    return torch.ops.aten.mkldnn_linear_backward_weights(*operands, like_weight, False)[0]


def _keep(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    x, weight = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (x, weight), (for_x, for_weight) = ctx.saved_tensors, ctx.needs_input_grad
    rows = gradient.reshape(-1, len(weight))
    return (
        _linear(gradient, weight.T) if for_x else None,
        _outer(rows, x.reshape(-1, weight.shape[1])) if for_weight else None,
    )


_linear.register_fake(lambda x, weight: x.new_empty(*x.shape[:-1], weight.shape[0]))
_linear.register_autograd(_backward, setup_context=_keep)
_outer.register_fake(lambda gradient, x: x.new_empty(gradient.shape[1], x.shape[1]))
OPERATION = torch.ops.bytelatent.linear.default
