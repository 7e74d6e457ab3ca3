"""Grouped matmuls in Triton, for the dtypes and GPUs for which torch has no kernel.

They read the groups' ends on the device, so the host never waits for the routing. Operands may have
any width and any strides. Importing this file needs Triton.
"""

# Triton reads a kernel's annotations, and accepts only its own.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor


def linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """[rows, in] and [groups, out, in] -> [rows, out], with zeros after the last group."""
    rows, (groups, outputs, inputs) = len(x), weight.shape
    y = x.new_empty(rows, outputs)
    tile_rows, tile_outputs = _tile_side(rows // groups), _tile_side(outputs)
    # However the rows are routed, each group adds at most one tile that is not full.
    row_tiles = triton.cdiv(rows, tile_rows) + groups
    _linear_kernel[(row_tiles * triton.cdiv(outputs, tile_outputs),)](
        *(x, weight, ends.contiguous(), y),
        *(rows, groups, outputs, inputs),
        *(*x.stride(), *weight.stride()),
        GROUP_SLOTS=triton.next_power_of_2(groups + 1),
        TILE_ROWS=tile_rows,
        TILE_OUTPUTS=tile_outputs,
        TILE_INPUTS=_tile_depth(x),
        PRECISION=_precision(),
        num_warps=_warps(tile_rows * tile_outputs),
    )
    return y


def outer(gradient: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """[rows, out] and [rows, in] -> each group's weight gradient, [groups, out, in]."""
    groups, outputs, inputs = len(ends), gradient.shape[1], x.shape[1]
    result = x.new_empty(groups, outputs, inputs)
    tile_outputs, tile_inputs = _tile_side(outputs), _tile_side(inputs)
    tiles = triton.cdiv(outputs, tile_outputs) * triton.cdiv(inputs, tile_inputs)
    _outer_kernel[(tiles, groups)](
        *(gradient, x, ends.contiguous(), result),
        *(outputs, inputs),
        *(*gradient.stride(), *x.stride()),
        TILE_OUTPUTS=tile_outputs,
        TILE_INPUTS=tile_inputs,
        TILE_ROWS=_tile_depth(x),
        PRECISION=_precision(),
        num_warps=_warps(tile_outputs * tile_inputs),
    )
    return result


def _tile_side(size: int) -> int:
    """Of the result. Few choices, since each is compiled when it is first met."""
    return 16 if size <= 16 else 128


def _tile_depth(x: Tensor) -> int:
    """Along the sum. With 64 bytes, three stages of both operands fit any shared memory."""
    return 64 // x.itemsize


def _warps(tile_items: int) -> int:
    return 8 if tile_items >= 128 * 128 else 4


def _precision() -> str:
    return "tf32" if torch.backends.cuda.matmul.allow_tf32 else "ieee"


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    x,
    weight,
    ends,
    y,
    rows,
    groups,
    outputs,
    inputs,
    x_row_stride,
    x_input_stride,
    weight_group_stride,
    weight_output_stride,
    weight_input_stride,
    GROUP_SLOTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A program computes one tile of y, whose rows all belong to one group."""
    output_tiles = tl.cdiv(outputs, TILE_OUTPUTS)
    row_tile = tl.program_id(0) // output_tiles
    output_tile = tl.program_id(0) % output_tiles

    # The rows after the last group count as one more group, and the slots after that are empty.
    slots = tl.arange(0, GROUP_SLOTS)
    group_ends = tl.load(ends + slots, mask=slots < groups, other=rows)
    group_starts = tl.load(ends + slots - 1, mask=(slots > 0) & (slots <= groups), other=rows)
    group_starts = tl.where(slots == 0, 0, group_starts)
    tiles_in_group = tl.cdiv(group_ends - group_starts, TILE_ROWS)
    tiles_before = tl.cumsum(tiles_in_group, 0) - tiles_in_group
    # One slot at most is this tile's. A spare tile has none, and so gets no rows.
    is_mine = (tiles_before <= row_tile) & (row_tile < tiles_before + tiles_in_group)
    group = tl.sum(tl.where(is_mine, slots, 0))
    first_row = tl.sum(tl.where(is_mine, group_starts + (row_tile - tiles_before) * TILE_ROWS, 0))
    end_row = tl.sum(tl.where(is_mine, group_ends, 0))

    row = (first_row + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    output = (output_tile * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)[None, :]
    matrix = weight + group.to(tl.int64) * weight_group_stride
    total = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    depth = tl.where((group < groups) & (first_row < end_row), inputs, 0)
    for first_input in range(0, depth, TILE_INPUTS):
        column = (first_input + tl.arange(0, TILE_INPUTS)).to(tl.int64)
        left = tl.load(
            x + row * x_row_stride + column[None, :] * x_input_stride,
            mask=(row < end_row) & (column[None, :] < inputs),
            other=0.0,
        )
        right = tl.load(
            matrix + column[:, None] * weight_input_stride + output * weight_output_stride,
            mask=(column[:, None] < inputs) & (output < outputs),
            other=0.0,
        )
        total = tl.dot(left, right, total, input_precision=PRECISION)
    tl.store(
        y + row * outputs + output,
        total.to(y.dtype.element_ty),
        mask=(row < end_row) & (output < outputs),
    )


@triton.jit
def _outer_kernel(
    gradient,
    x,
    ends,
    result,
    outputs,
    inputs,
    gradient_row_stride,
    gradient_output_stride,
    x_row_stride,
    x_input_stride,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A program sums one tile of one group's matrix over that group's rows, in a fixed order."""
    input_tiles = tl.cdiv(inputs, TILE_INPUTS)
    output_tile = tl.program_id(0) // input_tiles
    input_tile = tl.program_id(0) % input_tiles
    group = tl.program_id(1)
    start_row = tl.load(ends + group - 1, mask=group > 0, other=0)
    end_row = tl.load(ends + group)

    output = (output_tile * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)[:, None]
    column = (input_tile * TILE_INPUTS + tl.arange(0, TILE_INPUTS)).to(tl.int64)[None, :]
    total = tl.zeros((TILE_OUTPUTS, TILE_INPUTS), tl.float32)
    for first_row in range(start_row, end_row, TILE_ROWS):
        row = (first_row + tl.arange(0, TILE_ROWS)).to(tl.int64)
        left = tl.load(
            gradient + output * gradient_output_stride + row[None, :] * gradient_row_stride,
            mask=(output < outputs) & (row[None, :] < end_row),
            other=0.0,
        )
        right = tl.load(
            x + row[:, None] * x_row_stride + column * x_input_stride,
            mask=(row[:, None] < end_row) & (column < inputs),
            other=0.0,
        )
        total = tl.dot(left, right, total, input_precision=PRECISION)
    tl.store(
        result + (group.to(tl.int64) * outputs + output) * inputs + column,
        total.to(result.dtype.element_ty),
        mask=(output < outputs) & (column < inputs),
    )
