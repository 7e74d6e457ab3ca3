"""Lowers a mask, once for each microbatch, to the form that an attention kernel takes."""

import importlib.util
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)

from bytelatent.core.errors import UserError
from bytelatent.core.groups import Group
from bytelatent.core.masks import MaskSpec
from bytelatent.core.precision import to_compute_dtype
from bytelatent.models import tiles
from bytelatent.models.config import AttentionBackend, ModelConfig
from bytelatent.models.positions import alibi_slopes

# Query, key and value -> output, all [rows, length, heads, head width].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
# The same, with the log of each softmax's denominator [rows, length, heads, 1] in fp32, by which
# attention to several parts of the keys adds up.
AttendToPart = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

_NARROWEST_FLEX_HEAD = 16
_OTHERS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # for what the first cannot take
_SDPA_ORDERS = {
    "cudnn": [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, *_OTHERS],
    "flash": [SDPBackend.FLASH_ATTENTION, *_OTHERS],
}
_MASKED = -1e30  # finite, since a query may see no key of a part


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

    def of_own_heads(self, group: Group) -> "Scores":
        return self if self.slopes is None else replace(self, slopes=group.own(self.slopes))


@dataclass(frozen=True)
class Sdpa:
    mask: Tensor | None
    """Booleans, or a bias. None is plain causal attention, which the fastest kernels need."""
    scores: Scores
    preferred: AttentionBackend = "sdpa"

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
            bias = -scores.slopes[:, None, None] * spec.distance(*spec.grid(first_query))
        return cls(to_compute_dtype(torch.where(allowed, bias, -torch.inf)), scores)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if query.is_cuda and (missing := -query.shape[3] % 8):  # or no fused kernel would take it
            padded = (F.pad(x, (0, missing)) for x in (query, key, value))
            return self(*padded)[..., :-missing]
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
            order = _SDPA_ORDERS.get(self.preferred)
            with sdpa_kernel(order, set_priority=True) if order else nullcontext():
                return F.scaled_dot_product_attention(
                    *(query, key, value, mask, scores.dropout),
                    is_causal=mask is None,
                    scale=scores.scale,
                    enable_gqa=query.shape[1] != key.shape[1],
                ).transpose(1, 2)
        return self._unfused(query, key, value)[0]  # no fused kernel of SDPA's caps its scores

    def to_part(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, scores = self._unfused(*(x.transpose(1, 2) for x in (query, key, value)))
        return output, scores.logsumexp(-1, keepdim=True).transpose(1, 2)

    def _unfused(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        mask, settings = self.mask, self.scores
        assert mask is not None
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = softcapped(query @ key.mT * settings.scale, settings.softcap).float()
        if mask.is_floating_point():
            scores = scores + mask.float().clamp(min=_MASKED)
        else:
            scores = scores.where(mask, _MASKED)
        shares = F.dropout(scores.softmax(-1).to(value.dtype), settings.dropout)
        return (shares @ value).transpose(1, 2), scores


def softcapped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)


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
        return self._run(query, key, value).transpose(1, 2)

    def to_part(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, more = self._run(query, key, value, return_aux=AuxRequest(lse=True))
        return output.transpose(1, 2), more.lse.clamp(min=_MASKED).mT[..., None]

    def _run(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        cap, slopes, spec = self.scores.softcap, self.scores.slopes, self.spec

        def modify(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            score = softcapped(score, cap)
            if slopes is None:
                return score
            return score - slopes[head] * spec.distance(row, query, key)

        return _fused(flex_attention, query.device)(
            *(x.transpose(1, 2) for x in (query, key, value)),
            score_mod=None if self.scores.are_plain else modify,
            block_mask=self.blocks,
            scale=self.scores.scale,
            enable_gqa=query.shape[2] != key.shape[2],
            **options,
        )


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
    if config.attn_impl == "xformers":
        return Xformers.lower(spec, scores)
    is_long = spec.positions.is_cpu and spec.positions.shape[1] >= tiles.SHORTEST_ROW
    is_long = is_long and spec.part is None
    can_tile = is_long and not (spec.is_plain_causal or scores.softcap or scores.dropout)
    if config.attn_impl == "auto" and can_tile:
        return tiles.Tiles.lower(spec, scores.scale, scores.slopes)
    return _flex_or_sdpa(spec, scores, config)


def lower_part(spec: MaskSpec, scores: Scores, config: ModelConfig) -> AttendToPart:
    return _flex_or_sdpa(spec, scores, config).to_part


def _flex_or_sdpa(spec: MaskSpec, scores: Scores, config: ModelConfig) -> Flex | Sdpa:
    # SDPA computes every score under a mask; FlexAttention skips masked blocks, on a GPU.
    can_flex = spec.positions.is_cuda and config.head_width >= _NARROWEST_FLEX_HEAD
    is_plain = spec.is_plain_causal and scores.are_plain
    is_faster = can_flex and not is_plain and not scores.dropout
    if config.attn_impl == "flex_attention" or (config.attn_impl == "auto" and is_faster):
        return Flex.lower(spec, scores)
    return replace(Sdpa.lower(spec, scores), preferred=config.attn_impl)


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
