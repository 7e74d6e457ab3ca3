"""How a GPU attends to rows that come and go: each query is told the range of its keys."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bytelatent.core.transfers import to_device
from bytelatent.models.caches.row_cache import RowCache
from bytelatent.models.caches.slot_cache import SlotLayer
from bytelatent.models.ops.kernels import Attend, FlexRanges, Scores, Varlen
from bytelatent.models.ops.kernels.flex_ranges import FEWEST_KEYS
from bytelatent.models.ops.kernels.scores import widen_heads

_ROWS_IN_A_TILE = 8


class RangedRows(RowCache):
    """A step has one of a few numbers of rows. With that, all of its shapes and its kernels'
    arguments are fixed, however long the rows are, as a CUDA graph needs them to be."""

    is_new = False

    def __init__(self, places: int, capacity: int, device: torch.device) -> None:
        super().__init__(places, max(capacity, -(-FEWEST_KEYS // places)), device)
        # The compiler treats a size of 1 as a case of its own, so a lone row gets a filler. That
        # needs just one slot, where a second place would begin.
        self._slots_in_a_place = self._capacity + (places == 1)
        self._kernels: dict[int | None, Attend] = {}  # by window
        self._destinations = torch.empty(0)  # [rows]: the newest slots, counted over all places

    @property
    def rows_in_a_step(self) -> int:
        rows = len(self.lengths)
        tile = 2 if rows <= 2 else _ROWS_IN_A_TILE
        return min(-(-rows // tile) * tile, max(self._places, 2))

    def _allocate(self, like: Tensor) -> Tensor:
        parts, _, heads, width = widen_heads(like[:, :1]).shape
        return like.new_zeros(parts, self._places, self._slots_in_a_place, heads, width)

    def _begin_step(self) -> None:
        self._kernels.clear()
        self._destinations = to_device(self._starts() + self._newest, self._device)

    def _starts(self) -> Tensor:
        return torch.arange(len(self._newest)) * self._capacity

    def attend(self, layer: int, window: int | None, scores: Scores) -> SlotLayer:
        if window not in self._kernels:
            self._kernels[window] = self._lower(window, scores)
        return SlotLayer(self, layer, self._kernels[window])

    def store(self, layer: int, parts: Tensor) -> Tensor:
        """Takes [parts, rows, 1, heads, width], and returns [parts, slots, heads, width]."""
        slots = self._stored[layer].flatten(1, 2)
        return slots.index_copy_(1, self._destinations, widen_heads(parts).flatten(1, 2))

    def _lower(self, window: int | None, scores: Scores) -> Attend:
        rows, most_keys = len(self._newest), min(window or self._capacity, self._capacity)
        last = self._starts() + self._newest
        first = self._starts().maximum(last - most_keys + 1)
        if not scores.are_plain:
            ranges = (first[:, None], last[:, None], last[:, None])
            slots = self._places * self._slots_in_a_place
            return FlexRanges.to_cache(ranges, slots, scores, self._device)

        counts = last - first + 1
        table = torch.stack([torch.arange(rows + 1), F.pad(first, (0, 1)), F.pad(counts, (0, 1))])
        query_starts, key_starts, key_counts = to_device(table.int(), self._device)
        return Varlen(
            query_starts,
            key_starts,
            key_counts[:rows],
            most_queries=1,
            most_keys=most_keys,
            scale=scores.scale,
            is_causal=False,  # A lone query needs no mask.
        )
