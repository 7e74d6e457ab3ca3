"""One matmul for many experts. As an operation of its own, it compiles in any precision."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bytelatent.models import products

_FEWEST_ROWS_FOR_ONEDNN, _ROWS_AT_A_TIME = 128, 32


@torch.library.custom_op("bytelatent::grouped_linear", mutates_args=())
def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """[n, in] and [groups, out, in] -> [n, out]. Group g has the rows up to `ends[g]`, and rows
    after the last give zeros."""
    is_tall = len(x) >= _FEWEST_ROWS_FOR_ONEDNN * len(weight)
    if is_tall and products.suits_onednn(x, weight, weights=weight[0].numel()):
        y = x.new_empty(len(x), weight.shape[1])
        for matrix, span in zip(weight, _spans(ends), strict=True):
            # Each new shape costs a kernel, so a group runs on into the next, which overwrites it.
            rows = slice(span.start, span.stop + (span.start - span.stop) % _ROWS_AT_A_TIME)
            y[rows] = products.linear(x[rows], matrix)
    elif _has_kernel(x, weight.shape[1]):
        y = F.grouped_mm(x.contiguous(), weight.mT, offs=ends)
    else:
        y = x.new_empty(len(x), weight.shape[1])
        for matrix, rows in zip(weight, _spans(ends), strict=True):
            torch.mm(x[rows], matrix.T, out=y[rows])
    if x.is_cpu:
        y[int(ends[-1]) :] = 0
        return y
    return y.masked_fill_(torch.arange(len(y), device=y.device)[:, None] >= ends[-1], 0)


@torch.library.custom_op("bytelatent::grouped_outer", mutates_args=())
def _grouped_outer(gradient: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    if _has_kernel(x, gradient.shape[1]):
        return F.grouped_mm(gradient.contiguous().T, x.contiguous(), offs=ends)
    return torch.stack([gradient[rows].T @ x[rows] for rows in _spans(ends)])


def _has_kernel(x: Tensor, outputs: int) -> bool:
    is_aligned = all(width * x.itemsize % 16 == 0 for width in (x.shape[1], outputs))
    return is_aligned and len(x) > 0


def _spans(ends: Tensor) -> list[slice]:
    return [slice(*span) for span in pairwise([0, *ends.tolist()])]


@grouped_linear.register_fake
def _(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1])


@_grouped_outer.register_fake
def _(gradient: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    return x.new_empty(ends.shape[0], gradient.shape[1], x.shape[1])


def _keep(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    x, weight, ends = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight, ends)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    (x, weight, ends), (for_x, for_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
    return (
        grouped_linear(gradient, weight.mT, ends) if for_x else None,
        _grouped_outer(gradient, x, ends) if for_weight else None,
        None,
    )


grouped_linear.register_autograd(_backward, setup_context=_keep)
OPERATION = torch.ops.bytelatent.grouped_linear.default
