"""Inference over sequences of any lengths, by the flash and memory-efficient kernels in torch.

Both read each sequence's place and length from tensors. So they need no mask, no plan and no
compiler, and they read no key outside those places, however large the cache is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from bytelatent.core.transfers import to_device
from bytelatent.models.ops.kernels.scores import widen_heads
from bytelatent.models.ops.kernels.sdpa import flash_takes

# torch's public `varlen_attn` has neither fp32 nor wide heads, and in 2.11 no lengths of keys.
_flash_attention = torch.ops.aten._flash_attention_forward.default
_efficient_attention = torch.ops.aten._efficient_attention_forward.default
# The memory-efficient kernel's `custom_mask_type`.
_NO_MASK, _CAUSAL_FROM_THE_END = 0, 2


@dataclass(frozen=True)
class Varlen:
    """An `Attend` without gradients. Places count along all rows laid end to end."""

    query_starts: Tensor
    """[sequences + 1], int32. Each sequence ends where the next starts."""
    key_starts: Tensor
    """[sequences + 1], int32. The last is not used."""
    key_counts: Tensor
    """[sequences], int32."""
    most_queries: int
    most_keys: int
    scale: float
    is_causal: bool
    """A sequence's queries are then those of its last keys. Otherwise each sees all its keys."""
    window: int | None = None
    """For causal attention only."""

    @classmethod
    def within(
        cls, lengths: Sequence[int], window: int | None, scale: float, device: torch.device
    ) -> "Varlen":
        """Causal attention of each sequence to itself."""
        starts = to_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)
        counts = to_device(torch.tensor(lengths, dtype=torch.int32), device)
        return cls(starts, starts, counts, max(lengths), max(lengths), scale, True, window)

    @torch.compiler.disable
    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        flat = [widen_heads(x).flatten(0, 1) for x in (query, key, value)]  # [tokens, heads, width]
        output = self._flash(*flat) if flash_takes(flat[0]) else self._grouped_efficient(*flat)
        return output[..., : query.shape[3]].reshape(query.shape)

    def _flash(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output, *_ = _flash_attention(
            *(query, key, value),
            cum_seq_q=self.query_starts,
            cum_seq_k=self.key_starts,
            max_q=self.most_queries,
            max_k=self.most_keys,
            dropout_p=0.0,
            is_causal=self.is_causal,
            return_debug_mask=False,
            scale=self.scale,
            window_size_left=None if self.window is None else self.window - 1,
            window_size_right=None if self.window is None else 0,
            seqused_k=self.key_counts,
        )
        return output

    def _grouped_efficient(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """This kernel wants a key for each head, and a cache is too large to repeat."""
        grouped = query.unflatten(1, (key.shape[1], -1))  # [tokens, key heads, group, width]
        group = grouped.shape[2]
        if self.is_causal or group == 1:
            outputs = [self._efficient(each, key, value) for each in grouped.unbind(2)]
            return outputs[0] if group == 1 else torch.stack(outputs, 2).flatten(1, 2)
        # Without a mask, a group's heads can pose as further queries, so its keys are read once.
        posing = grouped.transpose(1, 2).flatten(0, 1)
        output = self._efficient(posing, key, value, queries_per_token=group)
        return output.unflatten(0, (-1, group)).transpose(1, 2).flatten(1, 2)

    def _efficient(
        self, query: Tensor, key: Tensor, value: Tensor, queries_per_token: int = 1
    ) -> Tensor:
        starts = self.query_starts
        output, *_ = _efficient_attention(
            *(query[None], key[None], value[None]),
            bias=None,
            cu_seqlens_q=starts if queries_per_token == 1 else starts * queries_per_token,
            cu_seqlens_k=self.key_starts,
            max_seqlen_q=self.most_queries * queries_per_token,
            max_seqlen_k=self.most_keys,
            dropout_p=0.0,
            custom_mask_type=_CAUSAL_FROM_THE_END if self.is_causal else _NO_MASK,
            scale=self.scale,
            seqlen_k=self.key_counts,
            window_size=self.window,
        )
        return output[0]
