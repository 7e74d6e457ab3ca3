"""Lowers a mask, once for each microbatch, to the form that an attention kernel takes."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from bytelatent.core.errors import UserError
from bytelatent.core.masks import MaskSpec
from bytelatent.core.precision import to_compute_dtype
from bytelatent.models.config import AttentionBackend, ModelConfig
from bytelatent.models.positions import alibi_slopes

# Query, key and value -> output, all [rows, length, heads, head width].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_NARROWEST_FLEX_HEAD = 16


@dataclass(frozen=True)
class Scores:
    """What happens to the products of queries and keys, other than masking."""

    scale: float
    softcap: float | None = None
    slopes: Tensor | None = None
    """[heads], for ALiBi."""
    dropout: float = 0.0

    @classmethod
    def of(cls, config: ModelConfig, device: torch.device, training: bool) -> "Scores":
        slopes = alibi_slopes(config.n_heads, device) if config.positions == "alibi" else None
        dropout = (config.attention_dropout or 0.0) if training else 0.0
        return cls(config.score_scale, config.attention_softcap, slopes, dropout)

    @property
    def are_plain(self) -> bool:
        return self.softcap is None and self.slopes is None


@dataclass(frozen=True)
class Sdpa:
    mask: Tensor | None
    """Booleans, or a bias. None is plain causal attention, which the fastest kernels need."""
    scores: Scores

    @classmethod
    def lower(cls, spec: MaskSpec, scores: Scores, first_query: int = 0) -> "Sdpa":
        if spec.is_plain_causal and scores.are_plain and first_query == 0:
            return cls(None, scores)
        allowed = spec.dense(first_query)
        if scores.are_plain:
            return cls(allowed, scores)
        bias = torch.zeros((), device=allowed.device)
        if scores.slopes is not None:
            # From the query rather than from 0, so that bf16 is exact where attention is strong.
            distance = spec.positions[:, None, None] - spec.positions[:, None, first_query:, None]
            bias = scores.slopes[:, None, None] * distance
        return cls(to_compute_dtype(torch.where(allowed, bias, -torch.inf)), scores)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        mask, scores = self.mask, self.scores
        if mask is not None and mask.is_floating_point():
            mask = mask.to(query.dtype)
        if mask is not None and scores.are_plain and query.shape[2] == 1:
            # A decoding step: a group's heads pose as several queries, so its keys are read once.
            grouped = query.reshape(*key.shape[:2], -1, query.shape[3])
            return F.scaled_dot_product_attention(
                grouped, key, value, mask, scores.dropout, scale=scores.scale
            ).reshape(len(query), 1, query.shape[1], -1)
        if mask is None or scores.softcap is None:
            return F.scaled_dot_product_attention(
                *(query, key, value, mask, scores.dropout),
                is_causal=mask is None,
                scale=scores.scale,
                enable_gqa=query.shape[1] != key.shape[1],
            ).transpose(1, 2)
        # No fused kernel of SDPA's caps its scores.
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        capped = softcapped(query @ key.mT * scores.scale, scores.softcap) + mask
        shares = F.dropout(capped.softmax(-1, torch.float32).to(value.dtype), scores.dropout)
        return (shares @ value).transpose(1, 2)


def softcapped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)


@dataclass(frozen=True)
class Flex:
    blocks: BlockMask
    scores: Scores
    positions: Tensor

    @classmethod
    def lower(cls, spec: MaskSpec, scores: Scores) -> "Flex":
        rows, length = spec.positions.shape
        device = spec.positions.device

        def allows(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return spec.allows(row, query, key)

        create = _fused(create_block_mask, device)
        return cls(
            create(allows, rows, None, length, length, device=device), scores, spec.positions
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cap, slopes, places = self.scores.softcap, self.scores.slopes, self.positions

        def modify(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            score = softcapped(score, cap)
            if slopes is None:
                return score
            return score + slopes[head] * (places[row, key] - places[row, query])

        return _fused(flex_attention, query.device)(
            *(x.transpose(1, 2) for x in (query, key, value)),
            score_mod=None if self.scores.are_plain else modify,
            block_mask=self.blocks,
            scale=self.scores.scale,
            enable_gqa=query.shape[2] != key.shape[2],
        ).transpose(1, 2)


def _fused(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Uncompiled, FlexAttention holds every score. Inside a compiled block it is fused already."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return function
    return _compiled(function)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


@dataclass(frozen=True)
class Xformers:
    bias: Any
    """Covers all rows laid end to end."""
    scores: Scores

    @classmethod
    def lower(cls, spec: MaskSpec, scores: Scores) -> "Xformers":
        from xformers.ops.fmha.attn_bias import BlockDiagonalCausalMask

        if spec.branch_ids is not None:
            raise UserError("xformers has no mask for branches. Set model.attn_impl=auto.")
        segments = spec.segment_ids
        rows = torch.zeros(spec.positions.shape) if segments is None else segments.cpu()
        lengths = [
            n for row in rows for n in row.unique_consecutive(return_counts=True)[1].tolist()
        ]
        bias = BlockDiagonalCausalMask.from_seqlens(lengths, device=spec.positions.device)
        return cls(bias if spec.window is None else bias.make_local_attention(spec.window), scores)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        from xformers.ops import memory_efficient_attention

        # Its backward pass has no grouped queries.
        groups = query.shape[2] // key.shape[2]
        key, value = (x.repeat_interleave(groups, dim=2) for x in (key, value))
        joined = (x.flatten(0, 1).unsqueeze(0) for x in (query, key, value))
        return memory_efficient_attention(
            *joined, attn_bias=self.bias, p=self.scores.dropout, scale=self.scores.scale
        ).reshape(query.shape)


def lower(spec: MaskSpec, scores: Scores, config: ModelConfig) -> Attend:
    backend = config.attn_impl
    if backend == "auto":
        # SDPA computes every score under a mask; FlexAttention skips masked blocks, on a GPU.
        can_flex = spec.positions.is_cuda and config.head_width >= _NARROWEST_FLEX_HEAD
        is_plain = spec.is_plain_causal and scores.are_plain
        backend = "flex_attention" if can_flex and not is_plain and not scores.dropout else "sdpa"
    if backend == "flex_attention":
        return Flex.lower(spec, scores)
    return Xformers.lower(spec, scores) if backend == "xformers" else Sdpa.lower(spec, scores)


def check_trainable(backend: AttentionBackend, device: torch.device) -> None:
    if backend in ("flex_attention", "xformers") and device.type != "cuda":
        raise UserError(
            f"model.attn_impl={backend} needs a GPU to train, and there is none. "
            "Set model.attn_impl=auto."
        )
    if backend == "xformers" and importlib.util.find_spec("xformers") is None:
        raise UserError(
            "model.attn_impl=xformers needs the xformers package. "
            "Install the build that matches your torch, or set model.attn_impl=auto."
        )
