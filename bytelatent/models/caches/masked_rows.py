"""How a CPU attends to rows that come and go: under a mask, and to a shared trunk at once.

The trunk of the tree of prompts is the prefix that all rows have.
"""

from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor

from bytelatent.core.transfers import to_device
from bytelatent.models.caches.cache import Cached, without_plans
from bytelatent.models.caches.prefixes import KeyTable, Prefix
from bytelatent.models.caches.row_cache import RowCache
from bytelatent.models.config import ModelConfig
from bytelatent.models.ops.kernels import Attend, Scores, Sdpa

# Unlike SDPA, it also returns the log of each softmax's denominator. It also reads its inputs as
# if their last dimension were contiguous, without checking that.
_cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def can_share_a_trunk(config: ModelConfig, device: torch.device) -> bool:
    """All queries must see all of it alike, whatever their positions."""
    return device.type == "cpu" and config.has_plain_scores and config.sliding_window is None


class MaskedRows(RowCache):
    """It also serves a GPU that has no compiler for the kernel that its model would need."""

    def __init__(
        self, places: int, capacity: int, device: torch.device, trunk: Prefix | None = None
    ) -> None:
        super().__init__(places, capacity, device, trunk)
        self._trunk = trunk
        self._trunk_keys: dict[int, Tensor] = {}  # layer -> [parts, heads, tokens, width]
        self._kernels: dict[int | None, tuple[slice, Sdpa]] = {}  # by window, with the slots seen
        self._destinations: tuple[Tensor, ...] = ()  # the newest tokens' places and slots

    def _allocate(self, like: Tensor) -> Tensor:
        # A head's keys lie side by side, as the kernel reads them.
        shape = (len(like), self._places, like.shape[2], self._capacity, like.shape[3])
        if like.is_cuda:
            return like.new_zeros(shape).transpose(2, 3)
        # numpy's zeros take no memory until they are written to, and most rows end early.
        zeros = torch.from_numpy(np.zeros(prod(shape) * like.itemsize, np.uint8))
        return zeros.view(like.dtype).view(shape).transpose(2, 3)

    def _begin_step(self) -> None:
        self._kernels.clear()
        both = torch.stack([torch.arange(len(self._newest)), self._newest])
        self._destinations = to_device(both, self._device).unbind()

    def attend(self, layer: int, window: int | None, scores: Scores) -> Cached:
        if window not in self._kernels:
            first = 0 if window is None else max(0, int(self._newest.min()) - window + 1)
            seen = slice(first, int(self._newest.max()) + 1)
            distance = self._newest.view(-1, 1, 1, 1) - torch.arange(seen.start, seen.stop)
            distance = to_device(distance, self._device)
            allowed = (distance >= 0) & (distance < (window or self._capacity))
            kernel = Sdpa.under(allowed, distance, scores)
            self._kernels[window] = seen, without_plans(kernel, self._device)
        seen, kernel = self._kernels[window]
        if self._trunk is None:
            return _MaskedLayer(self, layer, seen, kernel)
        if layer not in self._trunk_keys:
            keys = KeyTable(self._trunk.chain()).of_layer(layer)
            self._trunk_keys[layer] = keys.transpose(1, 2).contiguous()
        return _MaskedLayer(self, layer, seen, _WithTrunk(kernel, self._trunk_keys[layer]))

    def store(self, layer: int, parts: Tensor) -> Tensor:
        """Takes [parts, rows, heads, width], and returns [parts, rows, capacity, heads, width]."""
        stored = self._stored[layer]
        stored[:, self._destinations[0], self._destinations[1]] = parts
        return stored[:, : parts.shape[1]]


@dataclass(frozen=True)
class _MaskedLayer(Cached):
    cache: MaskedRows
    layer: int
    seen: slice
    kernel: Attend

    def __call__(self, query: Tensor, *parts: Tensor) -> Tensor:
        stored = self.cache.store(self.layer, torch.stack(parts)[:, :, 0])[:, :, self.seen]
        return self.kernel(query, stored[0], stored[-1])


@dataclass(frozen=True)
class _WithTrunk:
    """An `Attend` in which all rows' queries meet the trunk's keys in one matmul.

    So those keys are read once in a step, and not once for each row. This is Hydragen
    (https://arxiv.org/abs/2402.05099).
    """

    own: Sdpa
    trunk: Tensor
    """[parts, key heads, tokens, width]."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        assert self.own.mask is not None
        rows, scale, key_heads = len(query), self.own.scores.scale, key.shape[2]
        grouped = query.reshape(rows, key_heads, -1, query.shape[3]).contiguous()
        bias = torch.where(self.own.mask, 0.0, -torch.inf).to(query.dtype)
        own, own_total = _cpu_attention(
            grouped, key.transpose(1, 2), value.transpose(1, 2), attn_mask=bias, scale=scale
        )

        together = grouped.transpose(0, 1).flatten(1, 2)[None]  # [1, key heads, queries, width]
        results = _cpu_attention(together, self.trunk[:1], self.trunk[-1:], scale=scale)
        shared, shared_total = (x[0].unflatten(1, (rows, -1)).transpose(0, 1) for x in results)

        own_share = torch.sigmoid(own_total - shared_total)[..., None]
        return torch.lerp(shared, own, own_share.to(own.dtype)).reshape(query.shape)
