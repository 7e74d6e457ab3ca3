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

    @property
    def is_windowed(self) -> bool:
        return self.window is not None and self.window < self.positions.shape[1]

    @property
    def is_plain_causal(self) -> bool:
        return self.segment_ids is None and self.branch_ids is None and not self.is_windowed

    def allows(self, row: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """Whether `query` sees `key` in `row`. The three indices broadcast."""
        allowed = key <= query
        if self.segment_ids is not None:
            allowed = allowed & (self.segment_ids[row, key] == self.segment_ids[row, query])
        if self.branch_ids is not None:
            branch = self.branch_ids[row, key]
            allowed = allowed & ((branch == 0) | (branch == self.branch_ids[row, query]))
        if self.window is not None:
            distance = self.positions[row, query] - self.positions[row, key]
            allowed = allowed & (distance < self.window)
        return allowed

    def dense(self, first_query: int = 0) -> Tensor:
        """[rows or 1, 1, queries, length] booleans, for the queries from `first_query` on."""
        rows, keys = (torch.arange(n, device=self.positions.device) for n in self.positions.shape)
        return self.allows(rows.view(-1, 1, 1, 1), keys[first_query:].view(1, 1, -1, 1), keys)
