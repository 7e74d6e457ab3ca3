"""FlexAttention, which takes any mask and skips the blocks that it hides."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)

from bytelatent.core.masks import MaskSpec
from bytelatent.core.precision import to_compute_dtype
from bytelatent.models.ops.kernels.scores import (
    MASKED,
    Scores,
    softcapped,
    widen_heads,
    with_log_totals,
)
from bytelatent.system.compilers import allow_many_graphs

_WIDTHS_THAT_TORCH_TUNES = (64, 128, 256)
# By the most bytes in a head: the queries and the keys in a tile, and the tiles of keys in flight.
# The queries, and each such tile with its values, must fit in the GPU's shared memory. These take
# at most 128 KiB, of an A100's 163 and an H100's 227.
_FORWARD_TILES = {256: (64, 64, 3), 512: (64, 32, 3), 1024: (32, 16, 3), 2048: (16, 16, 1)}


@dataclass(frozen=True)
class Flex:
    blocks: BlockMask
    scores: Scores
    spec: MaskSpec

    @classmethod
    def lower(cls, spec: MaskSpec, scores: Scores) -> "Flex":
        (rows, queries, keys), device = spec.shape, spec.positions.device

        def allows(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return spec.allows(row, query, key)

        create = _fused(create_block_mask, device)
        return cls(create(allows, rows, None, queries, keys, device=device), scores, spec)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.scores.wants_totals:
            return with_log_totals(*self.to_part(query, key, value))
        return self._run(query, key, value).transpose(1, 2)[..., : value.shape[3]]

    def to_part(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, more = self._run(query, key, value, return_aux=AuxRequest(lse=True))
        log_totals = more.lse.clamp(min=MASKED).mT[..., None]
        return output.transpose(1, 2)[..., : value.shape[3]], log_totals

    def _run(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        cap, slopes, spec = self.scores.softcap, self.scores.slopes, self.spec

        def modify(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            score = softcapped(score, cap)
            if slopes is None:
                return score
            return score - slopes[head] * spec.distance(row, query, key)

        query, key, value = (
            widen_heads(to_compute_dtype(x)).transpose(1, 2) for x in (query, key, value)
        )
        return _fused(flex_attention, query.device)(
            query,
            key,
            value,
            score_mod=None if self.scores.are_plain else modify,
            block_mask=self.blocks,
            scale=self.scores.scale,
            enable_gqa=query.shape[1] != key.shape[1],
            kernel_options=kernel_options(query),
            **options,
        )


def kernel_options(query: Tensor) -> Any:
    """torch sizes its tiles for three head widths, and those for wide heads fit in no GPU."""
    # Its other kernel, for short rows, has tiles of its own, and would be one more to compile.
    options: dict[str, Any] = {"BACKEND": "TRITON"}
    width = query.shape[-1]
    if width in _WIDTHS_THAT_TORCH_TUNES:
        return options
    size = width * query.element_size()
    limit = min([each for each in _FORWARD_TILES if each >= size] or [max(_FORWARD_TILES)])
    queries, keys, stages = _FORWARD_TILES[limit]
    return options | {"fwd_BLOCK_M": queries, "fwd_BLOCK_N": keys, "fwd_num_stages": stages}


def _fused(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Uncompiled, FlexAttention holds every score. Inside a compiled block it is fused already."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return function
    return _compiled(function)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    allow_many_graphs()
    return torch.compile(function)
