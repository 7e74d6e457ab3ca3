"""Attention masks, described rather than stored."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class MaskSpec:
    """Causal attention, narrowed by each part that is set. Tensors are [rows, length]."""

    positions: Tensor
    segment_ids: Tensor | None = None
    branch_ids: Tensor | None = None
    window: int | None = None
    """How many tokens a query sees, itself included."""
    part: tuple[Tensor, Tensor] | None = None
    """For a kernel that has only some queries and some keys: their places in the row."""
    open_block_start: int | None = None
    """The tokens from this place on see each other, and the same earlier ones as the first."""

    @property
    def is_windowed(self) -> bool:
        return self.window is not None and self.window < self.positions.shape[1]

    @property
    def is_plain_causal(self) -> bool:
        narrowings = (self.segment_ids, self.branch_ids, self.part, self.open_block_start)
        return all(each is None for each in narrowings) and not self.is_windowed

    @property
    def shape(self) -> tuple[int, int, int]:
        """Rows, queries and keys."""
        rows, length = self.positions.shape
        if self.part is None:
            return rows, length, length
        return rows, len(self.part[0]), len(self.part[1])

    @property
    def query_positions(self) -> Tensor:
        return self.positions if self.part is None else self.positions[:, self.part[0]]

    def allows(self, row: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """Whether `query` sees `key` in `row`. The three indices broadcast."""
        asking, asked = self._places(query, key)
        allowed = asked <= asking
        if (start := self.open_block_start) is not None:
            is_in_block = asking >= start
            asking = asking.clamp(max=start)
            is_before = self.positions[row, asked] < self.positions[row, asking]
            allowed = torch.where(is_in_block, (asked >= start) | is_before, allowed)
        if self.segment_ids is not None:
            allowed = allowed & (self.segment_ids[row, asked] == self.segment_ids[row, asking])
        if self.branch_ids is not None:
            branch = self.branch_ids[row, asked]
            allowed = allowed & ((branch == 0) | (branch == self.branch_ids[row, asking]))
        if self.window is not None:
            distance = self.positions[row, asking] - self.positions[row, asked]
            allowed = allowed & (distance < self.window)
        return allowed

    def reaches(self, steps: int) -> Tensor:
        """[rows, length]: whether the place so many steps on is in the same row and document."""
        length = self.positions.shape[1]
        is_in_row = torch.arange(length, device=self.positions.device) < length - steps
        if self.segment_ids is None:
            return is_in_row.expand_as(self.positions)
        return is_in_row & (self.segment_ids.roll(-steps, 1) == self.segment_ids)

    def distance(self, row: Tensor, query: Tensor, key: Tensor) -> Tensor:
        asking, asked = self._places(query, key)
        return self.positions[row, asking] - self.positions[row, asked]

    def grid(self, first_query: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        """Indices that broadcast to [rows, 1, queries, keys], from `first_query` on."""
        rows, queries, keys = (torch.arange(n, device=self.positions.device) for n in self.shape)
        return rows.view(-1, 1, 1, 1), queries[first_query:].view(1, 1, -1, 1), keys

    def dense(self, first_query: int = 0) -> Tensor:
        """[rows or 1, 1, queries, keys] booleans."""
        return self.allows(*self.grid(first_query))

    def _places(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        return (query, key) if self.part is None else (self.part[0][query], self.part[1][key])
