"""FlexAttention for inference, compiled once for all numbers of rows and all lengths.

It serves where `Varlen` cannot: soft-capping, sinks, ALiBi and branches. The keys of all rows are
laid end to end, and each query sees one range of them, so the blocks to visit follow by arithmetic.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from bytelatent.core.masks import MaskSpec
from bytelatent.core.transfers import to_device
from bytelatent.models.ops.kernels.flex import kernel_options
from bytelatent.models.ops.kernels.scores import Scores, softcapped, widen_heads, with_log_totals
from bytelatent.system.compilers import allow_many_graphs

_BLOCK = 128
# The compiler treats a size of 1 as a case of its own, so there are always two blocks or more.
FEWEST_KEYS = 2 * _BLOCK
_FEWEST_QUERIES_IN_A_TILE = 16
_NO_WINDOW = 2**30


class _Ranges(NamedTuple):
    """Each [rows, queries], as places among the keys."""

    first: Tensor
    last: Tensor
    own: Tensor


class _Blocks(NamedTuple):
    """The blocks of keys that each block of queries visits."""

    counts: Tensor
    """[rows, 1, blocks of queries]."""
    indices: Tensor
    """[rows, 1, blocks of queries, blocks of keys]."""


class _Branches(NamedTuple):
    """Each [tokens]. A branch goes on from its trunk, so a place does not tell a position."""

    ids: Tensor
    positions: Tensor
    earliest: Tensor
    """The first position within each token's window."""


@dataclass(frozen=True)
class FlexRanges:
    """An `Attend` without gradients."""

    ranges: _Ranges
    blocks: _Blocks
    scores: Scores
    branches: _Branches | None = None
    is_one_row: bool = False
    """Its length varies. Otherwise the number of rows varies, and their length is fixed."""

    @classmethod
    def to_cache(
        cls, ranges: tuple[Tensor, Tensor, Tensor], keys: int, scores: Scores, device: torch.device
    ) -> "FlexRanges":
        """`ranges` has each query's first key, last key and own place, as [rows, queries]."""
        return cls(*_prepare(_Ranges(*ranges), keys, device), scores)

    @classmethod
    def along_one_row(
        cls, first: Tensor, own: Tensor, keys: int, scores: Scores, device: torch.device
    ) -> "FlexRanges":
        """Each of [queries] sees the keys from its `first` to its `own`."""
        missing = max(0, FEWEST_KEYS - len(own))
        first, own = (torch.cat([x, x[-1:].expand(missing)])[None] for x in (first, own))
        prepared = _prepare(_Ranges(first, own, own), max(keys, FEWEST_KEYS), device)
        return cls(*prepared, scores, is_one_row=True)

    @classmethod
    def lower(cls, spec: MaskSpec, scores: Scores, device: torch.device) -> "FlexRanges":
        """For rows that attend to themselves. The tensors of `spec` may be on the host."""
        tokens = spec.positions.numel()
        missing = max(0, FEWEST_KEYS - tokens)
        starts_anew = torch.zeros_like(spec.positions, dtype=torch.bool)
        starts_anew[:, 0] = True
        if spec.segment_ids is not None:
            starts_anew[:, 1:] = spec.segment_ids.diff() != 0
        starts_anew = F.pad(starts_anew.flatten(), (0, missing), value=True)
        own = torch.arange(tokens + missing, device=starts_anew.device)
        first = (own * starts_anew).cummax(0).values

        window, branches = spec.window or _NO_WINDOW, None
        if spec.branch_ids is None:
            first = first.maximum(own - window + 1)
        else:
            ids, positions = (
                to_device(F.pad(each.flatten(), (0, missing)).int(), device)
                for each in (spec.branch_ids, spec.positions)
            )
            branches = _Branches(ids, positions, earliest=positions - (window - 1))
        ranges = _Ranges(first[None], own[None], own[None])
        return cls(*_prepare(ranges, len(own), device), scores, branches, is_one_row=True)

    @torch.compiler.disable
    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries, keys, values = (self._end_to_end(x) for x in (query, key, value))
        queries = queries.unflatten(0, self.ranges.own.shape)  # [rows, queries, heads, width]
        attend = _attend
        if query.is_cuda:
            self._mark_varying_sizes(queries, keys, values)
            attend = _compiled_attend()
        output = attend(queries, keys, values, self.ranges, self.blocks, self.branches, self.scores)
        tokens = query.shape[0] * query.shape[1]
        output = output.flatten(0, 1)[:tokens].unflatten(0, query.shape[:2])
        if self.scores.wants_totals:
            return with_log_totals(output[..., : query.shape[3]], output[..., -1:])
        return output[..., : query.shape[3]]

    def _end_to_end(self, x: Tensor) -> Tensor:
        """[rows, length, heads, width] -> [tokens, heads, width], with the same strides always."""
        x = widen_heads(x).flatten(0, 1).contiguous()
        if self.is_one_row and len(x) < FEWEST_KEYS:
            x = F.pad(x, (0, 0, 0, 0, 0, FEWEST_KEYS - len(x)))
        return x

    def _mark_varying_sizes(self, queries: Tensor, keys: Tensor, values: Tensor) -> None:
        mark = torch._dynamo.maybe_mark_dynamic
        for each in (keys, values, *(self.branches or ())):
            mark(each, 0)
        for each in (queries, *self.ranges):
            mark(each, 1 if self.is_one_row else 0)
        for each in self.blocks:
            mark(each, 2 if self.is_one_row else 0)
        mark(self.blocks.indices, 3)


def _prepare(ranges: _Ranges, keys: int, device: torch.device) -> tuple[_Ranges, _Blocks]:
    """The ranges and their blocks, on the device. Neither end of a range may fall along a row."""
    queries = ranges.first.shape[1]
    block_starts = torch.arange(0, queries, _BLOCK, device=ranges.first.device)
    block_ends = (block_starts + _BLOCK - 1).clamp(max=queries - 1)
    lowest = ranges.first[:, None, block_starts] // _BLOCK
    highest = ranges.last[:, None, block_ends] // _BLOCK
    steps = torch.arange(-(-keys // _BLOCK), device=lowest.device)
    indices = (lowest[..., None] + steps).clamp(max=len(steps) - 1)

    def sent(x: Tensor) -> Tensor:
        return to_device(x.to(torch.int32, memory_format=torch.contiguous_format), device)

    return _Ranges(*map(sent, ranges)), _Blocks(sent(highest - lowest + 1), sent(indices))


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ranges: _Ranges,
    blocks: _Blocks,
    branches: _Branches | None,
    scores: Scores,
) -> Tensor:
    """`query` is [rows, queries, heads, width], and all rows share [keys, key heads, width]."""

    def allows(row: Tensor, head: Tensor, asking: Tensor, asked: Tensor) -> Tensor:
        allowed = (ranges.first[row, asking] <= asked) & (asked <= ranges.last[row, asking])
        if branches is None:
            return allowed
        branch = branches.ids[asked]
        is_related = (branch == 0) | (branch == branches.ids[asking])
        return allowed & is_related & (branches.positions[asked] >= branches.earliest[asking])

    def modify(score: Tensor, row: Tensor, head: Tensor, asking: Tensor, asked: Tensor) -> Tensor:
        score = softcapped(score, scores.softcap)
        if scores.slopes is None:
            return score
        if branches is None:
            distance = ranges.own[row, asking] - asked
        else:
            distance = branches.positions[asking] - branches.positions[asked]
        return score - scores.slopes[head] * distance

    mask = BlockMask.from_kv_blocks(
        *blocks,
        BLOCK_SIZE=_BLOCK,
        mask_mod=allows,
        seq_lengths=(query.shape[1], key.shape[0]),
        compute_q_blocks=False,  # which only a backward pass reads
    )
    options = kernel_options(query)
    if query.shape[1] == 1:  # a decoding step, whose one query would be padded to a large tile
        options["fwd_BLOCK_M"] = _FEWEST_QUERIES_IN_A_TILE
    output, more = flex_attention(
        query.transpose(1, 2),
        key[None].transpose(1, 2),
        value[None].transpose(1, 2),
        score_mod=None if scores.are_plain else modify,
        block_mask=mask,
        scale=scores.scale,
        enable_gqa=query.shape[2] != key.shape[1],
        kernel_options=options,
        return_aux=AuxRequest(lse=scores.wants_totals),
    )
    if more.lse is not None:
        output = with_log_totals(output, more.lse[..., None])
    return output.transpose(1, 2)


@cache
def _compiled_attend() -> Callable[..., Tensor]:
    allow_many_graphs()
    return torch.compile(_attend, dynamic=False, fullgraph=True)  # but for the sizes that we mark
