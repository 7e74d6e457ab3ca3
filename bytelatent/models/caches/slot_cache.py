"""The key and value cache on a GPU, whose shapes never change and which never waits for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from bytelatent.core.masks import MaskSpec
from bytelatent.core.transfers import to_device
from bytelatent.models.caches.cache import Cached, KVCache, StackCache
from bytelatent.models.config import ModelConfig
from bytelatent.models.ops.kernels import Attend, FlexRanges, Scores, Varlen
from bytelatent.models.ops.kernels.flex_ranges import FEWEST_KEYS
from bytelatent.models.ops.kernels.scores import widen_heads
from bytelatent.system.compilers import compiles_for_gpu


def new_stack_cache(
    config: ModelConfig, padding: Sequence[int], capacity: int, device: torch.device
) -> StackCache:
    """`padding` counts each row's leading filler; `capacity` includes it."""
    if reads_ranges(config, device):
        return SlotCache(padding, capacity, device)
    return KVCache(to_device(torch.tensor(padding), device), capacity)


def reads_ranges(config: ModelConfig, device: torch.device) -> bool:
    """Whether there is a kernel that is told a range of keys for each query, in place of a mask."""
    return device.type == "cuda" and (config.has_plain_scores or compiles_for_gpu())


class SlotCache(StackCache):
    """Each layer has one run of slots, and each row its own stretch of that run.

    The kernels are told which slots each row has filled, and read no others. So a finished row is
    dropped without a copy. Those numbers are kept on the host, so it asks the GPU nothing.
    """

    def __init__(self, padding: Sequence[int], capacity: int, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._size = max(len(padding) * capacity, FEWEST_KEYS)
        self._stored: dict[int, Tensor] = {}  # layer -> [2 or 1, slots, heads, width]
        self._next = torch.arange(len(padding)) * capacity  # [rows]: the first free slot
        self._first = self._next + torch.tensor(padding)  # [rows]: the first after the filler
        self._newest = torch.empty(len(padding), 0)  # [rows, length]: the newest tokens' slots
        self._destinations = torch.empty(0)  # [tokens]: the same on the device, as they are fed
        self._is_real = torch.empty(0)  # [rows, length]: which of the newest tokens are no filler
        self._passes = 0

    @property
    def is_new(self) -> bool:
        return self._passes == 1

    def advance(self, length: int, packed: bool = False, is_open_block: bool = False) -> Tensor:
        self._newest = self._next[:, None] + torch.arange(length)
        self._next = self._next + length
        self._is_real = self._newest >= self._first[:, None]
        self.has_open_block = is_open_block
        return self._begin_pass(packed)

    def advance_some(self, counts: Sequence[int], length: int, may_pack: bool) -> Tensor:
        # A row's filler comes last, where causality hides it, and later tokens overwrite it.
        self._newest = self._next[:, None] + torch.arange(length)
        self._next = self._next + torch.tensor(counts)
        self._is_real = self._newest < self._next[:, None]
        # A step takes as long as reading the weights does, so packing it would gain nothing.
        return self._begin_pass(packed=may_pack and self._passes == 0)

    def _take_back(self, counts: Sequence[int]) -> None:
        self._next = self._next - torch.tensor(counts)

    def keep(self, rows: Sequence[int]) -> None:
        kept = torch.tensor(rows)
        self._first, self._next = self._first[kept], self._next[kept]
        self._newest = self._newest[kept]
        if self.states:
            self._keep_states(to_device(kept, self._device))
        self._kernels.clear()

    def close_block(self) -> None:
        super().close_block()
        self._destinations = to_device(self._newest.flatten(), self._device)  # rows may have gone

    def attend(self, layer: int, window: int | None, scores: Scores) -> "SlotLayer":
        if window not in self._kernels:
            lower = self._among_prompts if self.is_new else self._to_slots
            self._kernels[window] = lower(window, scores)
        return SlotLayer(self, layer, self._kernels[window])

    def store(self, layer: int, parts: Tensor) -> Tensor:
        """Takes [parts, rows, length, heads, width], and returns [parts, slots, heads, width]."""
        new = widen_heads(parts).flatten(1, 2)
        if layer not in self._stored:
            # FlexAttention reads whole blocks and weighs the unused slots by 0, so none may be NaN.
            self._stored[layer] = new.new_zeros(len(new), self._size, *new.shape[2:])
        return self._stored[layer].index_copy_(1, self._destinations, new)

    def _begin_pass(self, packed: bool) -> Tensor:
        self._passes += 1
        self._kernels.clear()
        slots, positions = self._newest, (self._newest - self._first[:, None]).clamp(min=0)
        self._places, self._unpacked_shape = None, (len(slots), slots.shape[1])
        if packed:
            self._places = to_device(self._is_real.nonzero(), self._device).unbind(1)
            slots, positions = slots[self._is_real][None], positions[self._is_real][None]
        slots, positions = to_device(torch.stack([slots, positions]), self._device)
        self._destinations = slots.flatten()
        return positions

    def _among_prompts(self, window: int | None, scores: Scores) -> Attend:
        """Attention among the tokens as they are fed, which needs nothing from the slots."""
        if self._places is not None:
            lengths = self._is_real.sum(1)
        else:  # each row's leading filler is a sequence of its own
            filler = self._first - self._newest[:, 0]
            lengths = torch.stack([filler, self._newest.shape[1] - filler], 1).flatten()
        lengths = lengths[lengths > 0]
        if scores.are_plain:
            return Varlen.within(lengths.tolist(), window, scores.scale, self._device)
        sequences = torch.repeat_interleave(lengths)[None]
        places = torch.arange(sequences.shape[1])[None]
        return FlexRanges.lower(MaskSpec(places, sequences, window=window), scores, self._device)

    def _to_slots(self, window: int | None, scores: Scores) -> Attend:
        rows, length = self._newest.shape
        # The first and the last slot that each query sees, both [rows, length].
        first, last = self._first[:, None].expand(rows, length), self._newest
        if window is not None:
            first = first.maximum(self._newest - window + 1)
        if self.has_open_block:  # whose tokens see what its first one sees, and each other
            first, last = first[:, :1].expand(rows, length), last[:, -1:].expand(rows, length)
        if not scores.are_plain:
            ranges = (first, last, self._newest)
            return FlexRanges.to_cache(ranges, self._size, scores, self._device)

        counts = last[:, -1] - first[:, 0] + 1
        query_starts = torch.arange(rows + 1) * length
        table = torch.stack([query_starts, F.pad(first[:, 0], (0, 1)), F.pad(counts, (0, 1))])
        query_starts, key_starts, key_counts = to_device(table.int(), self._device)
        # A lone query needs no mask, and flash then spreads a row's keys over the whole GPU.
        is_causal = length > 1 and not self.has_open_block
        return Varlen(
            query_starts,
            key_starts,
            key_counts[:rows],
            most_queries=length,
            most_keys=int(counts.max()),
            scale=scores.scale,
            is_causal=is_causal,
            window=window if is_causal else None,
        )


class Slots(Protocol):
    """A cache that keeps all rows' keys in one run of slots."""

    @property
    def is_new(self) -> bool: ...

    def store(self, layer: int, parts: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class SlotLayer(Cached):
    """Its tensors may have their rows laid end to end, as [1, rows * length, heads, width]."""

    cache: Slots
    layer: int
    kernel: Attend

    def __call__(self, query: Tensor, *parts: Tensor) -> Tensor:
        if self.is_new:
            return self.store_only(*parts)(query, parts[0], parts[-1])
        return self.with_stacked(query, torch.stack(parts))

    @property
    def is_new(self) -> bool:
        return self.cache.is_new

    def store_only(self, *parts: Tensor) -> Attend:
        self.cache.store(self.layer, torch.stack(parts))
        return self.kernel

    def with_stacked(self, query: Tensor, parts: Tensor) -> Tensor:
        stored = self.cache.store(self.layer, parts)
        return self.kernel(query, stored[:1], stored[-1:])
