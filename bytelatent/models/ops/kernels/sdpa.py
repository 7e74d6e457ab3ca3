"""torch's `scaled_dot_product_attention`, which chooses among cuDNN, flash and its own kernels."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bytelatent.core.masks import MaskSpec
from bytelatent.core.precision import to_compute_dtype
from bytelatent.models.config import AttentionBackend
from bytelatent.models.ops.kernels.scores import (
    MASKED,
    Scores,
    softcapped,
    widen_heads,
    with_log_totals,
)

_OTHERS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # for what the first cannot take
_ORDERS = {
    "cudnn": [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, *_OTHERS],
    "flash": [SDPBackend.FLASH_ATTENTION, *_OTHERS],
}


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
        distance = None if scores.slopes is None else spec.distance(*spec.grid(first_query))
        return cls.under(spec.dense(first_query), distance, scores)

    @classmethod
    def under(cls, allowed: Tensor, distance: Tensor | None, scores: Scores) -> "Sdpa":
        """Both are [rows or 1, 1, queries, keys]. Only ALiBi needs each key's distance."""
        if scores.are_plain:
            return cls(allowed, scores)
        bias = torch.zeros((), device=allowed.device)
        if scores.slopes is not None:
            assert distance is not None
            # From the query rather than from 0, so that bf16 is exact where attention is strong.
            bias = -scores.slopes[:, None, None] * distance
        return cls(to_compute_dtype(torch.where(allowed, bias, -torch.inf)), scores)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.scores.wants_totals:
            return with_log_totals(*self.to_part(query, key, value))
        if not query.is_cuda:
            return self._attend(query, key, value)
        inputs = (widen_heads(to_compute_dtype(x)) for x in (query, key, value))
        return self._attend(*inputs)[..., : value.shape[3]]

    def to_part(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, scores = self._unfused(*(x.transpose(1, 2) for x in (query, key, value)))
        return output, scores.logsumexp(-1, keepdim=True).transpose(1, 2)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        mask, scores = self.mask, self.scores
        if mask is not None and scores.softcap is not None:  # which no kernel of SDPA's applies
            return self._unfused(query, key, value)[0]
        if mask is not None and mask.is_floating_point():
            mask = mask.to(query.dtype)
        rows, heads, queries, width = query.shape

        if mask is not None and scores.are_plain and queries == 1:
            # A decoding step: a group's heads pose as several queries, so its keys are read once.
            grouped = query.reshape(rows, key.shape[1], -1, width)
            return self._fused(grouped, key, value, mask).reshape(rows, 1, heads, -1)
        if query.is_cuda and not (mask is None and flash_takes(query)):
            # The kernel that takes everything else wants a key for each head. Without one, SDPA
            # would fall to its math kernel, which holds every score.
            key, value = (repeat_heads(x, heads, dim=1) for x in (key, value))
        return self._fused(query, key, value, mask).transpose(1, 2)

    def _fused(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """All are [rows, heads, length, width]."""
        order = _ORDERS.get(self.preferred)
        with sdpa_kernel(order, set_priority=True) if order else nullcontext():
            return F.scaled_dot_product_attention(
                *(query, key, value, mask, self.scores.dropout),
                is_causal=mask is None,
                scale=self.scores.scale,
                enable_gqa=query.shape[1] != key.shape[1],
            )

    def _unfused(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the masked scores [rows, heads, queries, keys]."""
        mask, settings = self.mask, self.scores
        assert mask is not None
        key, value = (repeat_heads(x, query.shape[1], dim=1) for x in (key, value))
        scores = softcapped(query @ key.mT * settings.scale, settings.softcap).float()
        if mask.is_floating_point():
            scores = scores + mask.float().clamp(min=MASKED)
        else:
            scores = scores.where(mask, MASKED)
        shares = F.dropout(scores.softmax(-1).to(value.dtype), settings.dropout)
        return (shares @ value).transpose(1, 2), scores


def repeat_heads(x: Tensor, heads: int, dim: int) -> Tensor:
    """Gives each of so many query heads its own copy of its group's keys or values."""
    return x if x.shape[dim] == heads else x.repeat_interleave(heads // x.shape[dim], dim)


def flash_takes(query: Tensor) -> bool:
    """Whether torch's flash kernel runs, both ways, on this GPU, precision and head width."""
    gpu = torch.cuda.get_device_capability(query.device)
    if query.dtype == torch.float32 or gpu < (8, 0):
        return False
    has_large_shared_memory = gpu == (8, 0) or gpu[0] in (9, 10)
    return query.shape[-1] <= (256 if has_large_shared_memory else 192)
