"""One matmul for many experts. As an operation of its own, it compiles in any precision.

On a GPU the groups' ends stay on the device. torch has such a kernel for bf16 on Hopper and
Blackwell. Elsewhere its `grouped_mm` reads the ends on the host, so ours in Triton stand in.
"""

import logging
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bytelatent.models.ops import products
from bytelatent.models.ops.kernel_trial import find_fault

logger = logging.getLogger(__name__)

_FEWEST_ROWS_FOR_ONEDNN, _ROWS_AT_A_TIME = 128, 32
_ALIGNMENT_BYTES = 16  # of a row, for torch's `grouped_mm`
_GENERATIONS_WITH_A_KERNEL = (9, 10)
_FEW_ROWS = 16  # in a group, up to which our kernel takes smaller tiles

# Two matrices and the groups' ends -> their grouped product.
_Product = Callable[[Tensor, Tensor, Tensor], Tensor]
# A product, its dtype and its matrices' widths -> the form that won the trial.
_CHOSEN: dict[tuple[object, ...], _Product] = {}


@torch.library.custom_op("bytelatent::grouped_linear", mutates_args=())
def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """[n, in] and [groups, out, in] -> [n, out]. Group g has the rows up to `ends[g]`, and rows
    after the last give zeros."""
    if len(x) == 0:
        return x.new_empty(0, weight.shape[1])
    if not x.is_cuda:
        return _plain_linear(x, weight, ends)
    if _torch_has_kernel(x):
        return _padded_linear(x, weight, ends)
    return _triton_or_plain(_triton_linear, _plain_linear, x, weight, ends)


@torch.library.custom_op("bytelatent::grouped_outer", mutates_args=())
def _grouped_outer(gradient: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """[n, out] and [n, in] -> the weight's gradient, [groups, out, in]."""
    if len(x) == 0:
        return x.new_zeros(len(ends), gradient.shape[1], x.shape[1])
    if not x.is_cuda:
        return _plain_outer(gradient, x, ends)
    if _torch_has_kernel(x):
        return _padded_outer(gradient, x, ends)
    return _triton_or_plain(_triton_outer, _plain_outer, gradient, x, ends)


def _torch_has_kernel(x: Tensor) -> bool:
    generation, _ = torch.cuda.get_device_capability(x.device)
    return x.dtype == torch.bfloat16 and generation in _GENERATIONS_WITH_A_KERNEL


def _padded_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """torch's kernel, for any widths. Aligned operands are not copied."""
    outputs, inputs = weight.shape[1:]
    more_inputs, more_outputs = _padding(inputs, x), _padding(outputs, x)
    if more_inputs or more_outputs:
        weight = F.pad(weight, (0, more_inputs, 0, more_outputs))
    y = F.grouped_mm(_with_aligned_rows(x), weight.mT, offs=ends)[:, :outputs].contiguous()
    # The kernel leaves the rows after the last group as it found them.
    return y.masked_fill_(torch.arange(len(y), device=y.device)[:, None] >= ends[-1], 0)


def _padded_outer(gradient: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    product = F.grouped_mm(_with_aligned_rows(gradient).T, _with_aligned_rows(x), offs=ends)
    return product[:, : gradient.shape[1], : x.shape[1]].contiguous()


def _with_aligned_rows(x: Tensor) -> Tensor:
    padding = _padding(x.shape[1], x)
    return (F.pad(x, (0, padding)) if padding else x).contiguous()


def _padding(width: int, like: Tensor) -> int:
    return -width % (_ALIGNMENT_BYTES // like.itemsize)


def _triton_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    from bytelatent.models.ops import grouped_triton  # A CPU build of torch comes without Triton.

    return grouped_triton.linear(x, weight, ends)


def _triton_outer(gradient: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    from bytelatent.models.ops import grouped_triton

    return grouped_triton.outer(gradient, x, ends)


def _triton_or_plain(
    kernel: _Product, plain: _Product, left: Tensor, right: Tensor, ends: Tensor
) -> Tensor:
    """The first use of each shape of weight decides: once for decoding, and once for the rest."""
    has_few_rows = len(left) // len(ends) <= _FEW_ROWS
    is_transposed = right.stride(-1) != 1
    key = (kernel, left.dtype, left.shape[1], right.shape[1:], is_transposed, has_few_rows)
    if key not in _CHOSEN:
        # The real operands may prove nothing: an adapter starts at zero, and a rank may have no
        # routed rows. The trial's own generator leaves dropout's random numbers alone.
        generator = torch.Generator(left.device).manual_seed(0)
        noise = [torch.empty_like(each).normal_(generator=generator) for each in (left, right)]
        numbers = torch.arange(1, len(ends) + 1, device=ends.device)
        even_ends = (numbers * len(left) // len(ends)).int()
        fault = find_fault(
            lambda: [kernel(noise[0], noise[1], even_ends)],
            lambda: [plain(noise[0], noise[1], even_ends)],
            is_timed=not torch.are_deterministic_algorithms_enabled(),
        )
        if fault:
            logger.warning("The experts' Triton kernel gives way to the plain form: %s.", fault)
        _CHOSEN[key] = plain if fault else kernel
    return _CHOSEN[key](left, right, ends)


def _plain_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """A matmul for each group. On a GPU, it waits for the device."""
    ends = ends.cpu()
    is_tall = len(x) >= _FEWEST_ROWS_FOR_ONEDNN * len(weight)
    if is_tall and products.suits_onednn(x, weight, weights=weight[0].numel()):
        y = x.new_empty(len(x), weight.shape[1])
        for matrix, span in zip(weight, _spans(ends), strict=True):
            # Each new shape costs a kernel, so a group runs on into the next, which overwrites it.
            rows = slice(span.start, span.stop + (span.start - span.stop) % _ROWS_AT_A_TIME)
            y[rows] = products.linear(x[rows], matrix)
    elif _torch_can_loop(x, weight.shape[1]):
        y = F.grouped_mm(x.contiguous(), weight.mT, offs=ends)
    else:
        y = x.new_empty(len(x), weight.shape[1])
        for matrix, rows in zip(weight, _spans(ends), strict=True):
            torch.mm(x[rows], matrix.T, out=y[rows])
    y[int(ends[-1]) :].zero_()
    return y


def _plain_outer(gradient: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    if _torch_can_loop(x, gradient.shape[1]):
        return F.grouped_mm(gradient.contiguous().T, x.contiguous(), offs=ends)
    product = x.new_empty(len(ends), gradient.shape[1], x.shape[1])
    for matrix, rows in zip(product, _spans(ends), strict=True):
        torch.mm(gradient[rows].T, x[rows], out=matrix)
    return product


def _torch_can_loop(x: Tensor, outputs: int) -> bool:
    """On a CPU, `grouped_mm` is the same loop in C++."""
    return x.is_cpu and not (_padding(x.shape[1], x) or _padding(outputs, x))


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
