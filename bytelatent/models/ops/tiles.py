"""Attention on a CPU that leaves out what a mask hides, as FlexAttention does on a GPU.

A row's queries are cut into tiles, and each tile attends only to the keys that it can see.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from bytelatent.core.masks import MaskSpec
from bytelatent.core.precision import to_compute_dtype

SHORTEST_ROW = 256
# torch's kernel takes 512 keys at a time, so under a causal mask it computes all scores of a row of
# that length, and three quarters at twice that. Longer rows waste too little for tiles to pay.
LONGEST_CAUSAL_ROW = 1024
_ALL_ROWS = -1
_TILE = 128  # queries, below which the kernel loses more than skipping gains
_aten = torch.ops.aten


@dataclass(frozen=True)
class Tiles:
    """To torch.compile it is one operation, so other masks cause no recompilation."""

    table: Tensor
    """[tiles, 5]: row, first key, first query, end, and the heads of its bias or 0 if causal."""
    biases: Tensor
    """Those of all tiles, end to end."""
    scale: float

    @classmethod
    def lower(cls, spec: MaskSpec, scale: float, slopes: Tensor | None) -> "Tiles":
        table, biases = [], [torch.zeros(2)]  # a size of 0 or 1 would be compiled as a constant
        are_alike = spec.is_plain_causal and slopes is None
        for row in [_ALL_ROWS] if are_alike else range(len(spec.positions)):
            cuts = _causal_cut(spec) if are_alike else _cut(spec, row)
            for first_key, start, stop, is_causal in cuts:
                heads = 0
                if not is_causal or slopes is not None:
                    bias = _bias(spec, row, torch.arange(first_key, stop), stop - start, slopes)
                    heads = len(bias)
                    biases.insert(-1, bias.flatten())
                table.append((row, first_key, start, stop, heads))
        tensors = torch.tensor([*table, (0,) * 5]), to_compute_dtype(torch.cat(biases))
        for tensor in tensors:
            torch._dynamo.mark_dynamic(tensor, 0)
        return cls(*tensors, scale)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _attend(query, key, value, self.table, self.biases.to(query.dtype), self.scale)[0]


def _causal_cut(spec: MaskSpec) -> Iterator[tuple[int, int, int, bool]]:
    length = spec.positions.shape[1]
    for start in range(0, length, _TILE):
        yield 0, start, min(start + _TILE, length), start == 0


def _cut(spec: MaskSpec, row: int) -> Iterator[tuple[int, int, int, bool]]:
    """Each tile's first key, first query and end, and whether causality is its whole mask."""
    length, edges = spec.positions.shape[1], [0]
    if spec.segment_ids is not None:
        edges += (spec.segment_ids[row].diff().nonzero().flatten() + 1).tolist()
    start, has_branches = 0, spec.branch_ids is not None
    for first, stop in pairwise([*edges, length]):
        if stop - start < _TILE // 2 and stop < length:
            continue  # short documents share a tile
        if spec.window is None or has_branches or stop - start <= spec.window:
            yield start, start, stop, start == first and not has_branches
        else:
            step = max(_TILE, spec.window // 2)
            for at in range(start, stop, step):
                yield max(start, at - spec.window + 1), at, min(at + step, stop), False
        start = stop


def _bias(spec: MaskSpec, row: int, keys: Tensor, queries: int, slopes: Tensor | None) -> Tensor:
    """[1 or heads, queries, keys]."""
    part = replace(spec, part=(keys[-queries:], keys))
    indices = (torch.tensor(row), *part.grid()[1:])
    bias = torch.zeros(()) if slopes is None else -slopes[:, None, None] * part.distance(*indices)
    return torch.where(part.allows(*indices), bias, -torch.inf)[0]


def _tiles(table: Tensor, biases: Tensor) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
    """The index of each tile's queries and of its keys, and the kernel's options for it."""
    used = 0
    for row, first_key, start, stop, heads in table[:-1].tolist():
        shape = torch.Size([1, heads, stop - start, stop - first_key])
        bias = biases[used : (used := used + shape.numel())].view(shape) if heads else None
        rows = slice(None) if row == _ALL_ROWS else slice(row, row + 1)
        options = {"dropout_p": 0.0, "is_causal": not heads, "attn_mask": bias}
        yield (rows, slice(start, stop)), (rows, slice(first_key, stop)), options


@torch.library.custom_op("bytelatent::attend_in_tiles", mutates_args=())
def _attend(
    query: Tensor, key: Tensor, value: Tensor, table: Tensor, biases: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    output, log_totals = _empty_results(query)
    for asking, asked, options in _tiles(table, biases):
        inputs = (x.transpose(1, 2) for x in (query[asking], key[asked], value[asked]))
        results = _aten._scaled_dot_product_flash_attention_for_cpu(*inputs, scale=scale, **options)
        output[asking], log_totals[asking] = (x.transpose(1, 2) for x in results)
    return output, log_totals


@torch.library.custom_op("bytelatent::attend_in_tiles_backward", mutates_args=())
def _attend_backward(output_grad: Tensor, saved: list[Tensor], scale: float) -> list[Tensor]:
    query, key, value, table, biases, output, log_totals = saved
    gradients = [x.new_zeros(x.shape) for x in saved[:3]]
    for asking, asked, options in _tiles(table, biases):
        inputs = [output_grad[asking], query[asking], key[asked], value[asked], output[asking]]
        found = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(x.transpose(1, 2) for x in (*inputs, log_totals[asking])), scale=scale, **options
        )
        for total, index, part in zip(gradients, (asking, asked, asked), found, strict=True):
            total[index] += part.transpose(1, 2)
    return gradients


def _empty_results(query: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:3], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:-1], *output)
    ctx.scale = inputs[-1]


def _backward(ctx: Any, output_grad: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
    return *_attend_backward(output_grad, list(ctx.saved_tensors), ctx.scale), None, None, None


_attend.register_fake(_empty_results)
_attend.register_autograd(_backward, setup_context=_save)
_attend_backward.register_fake(lambda _, saved, scale: [x.new_empty(x.shape) for x in saved[:3]])
OPERATION = torch.ops.bytelatent.attend_in_tiles.default
