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
from bytelatent.models.config import AttentionBackend, ModelConfig

# Query, key and value -> output, all [rows, length, heads, head width].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_NARROWEST_FLEX_HEAD = 16


@dataclass(frozen=True)
class Sdpa:
    mask: Tensor | None
    """None is plain causal attention, which the fastest kernels need."""

    @classmethod
    def lower(cls, spec: MaskSpec) -> "Sdpa":
        return cls(None if spec.is_plain_causal else spec.dense())

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            attn_mask=self.mask,
            is_causal=self.mask is None,
            enable_gqa=query.shape[2] != key.shape[2],
        ).transpose(1, 2)


@dataclass(frozen=True)
class Flex:
    blocks: BlockMask

    @classmethod
    def lower(cls, spec: MaskSpec) -> "Flex":
        rows, length = spec.positions.shape
        device = spec.positions.device

        def allows(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return spec.allows(row, query, key)

        create = _fused(create_block_mask, device)
        return cls(create(allows, rows, None, length, length, device=device))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _fused(flex_attention, query.device)(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            block_mask=self.blocks,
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

    @classmethod
    def lower(cls, spec: MaskSpec) -> "Xformers":
        from xformers.ops.fmha.attn_bias import BlockDiagonalCausalMask

        if spec.branch_ids is not None:
            raise UserError("xformers has no mask for branches. Set model.attn_impl=auto.")
        segments = spec.segment_ids
        rows = torch.zeros(spec.positions.shape) if segments is None else segments.cpu()
        lengths = [
            n for row in rows for n in row.unique_consecutive(return_counts=True)[1].tolist()
        ]
        bias = BlockDiagonalCausalMask.from_seqlens(lengths, device=spec.positions.device)
        return cls(bias if spec.window is None else bias.make_local_attention(spec.window))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        from xformers.ops import memory_efficient_attention

        # Its backward pass has no grouped queries.
        groups = query.shape[2] // key.shape[2]
        key, value = (x.repeat_interleave(groups, dim=2) for x in (key, value))
        joined = (x.flatten(0, 1).unsqueeze(0) for x in (query, key, value))
        return memory_efficient_attention(*joined, attn_bias=self.bias).reshape(query.shape)


def lower(spec: MaskSpec, config: ModelConfig) -> Attend:
    backend = config.attn_impl
    if backend == "auto":
        # SDPA computes every score under a mask; FlexAttention skips masked blocks, on a GPU.
        can_skip = spec.positions.is_cuda and config.head_width >= _NARROWEST_FLEX_HEAD
        backend = "flex_attention" if can_skip and not spec.is_plain_causal else "sdpa"
    if backend == "flex_attention":
        return Flex.lower(spec)
    return Xformers.lower(spec) if backend == "xformers" else Sdpa.lower(spec)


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
