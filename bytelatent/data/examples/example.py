"""An example as the model is fed it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

UNSCORED = -1
# Stored examples rely on this.
CELL = np.dtype([("token", "<i4"), ("target", "<i4"), ("branch", "u1")])


@dataclass(frozen=True)
class Example:
    cells: NDArray[Any]
    extras: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """A value for each cell."""

    @classmethod
    def of(cls, tokens: Sequence[int], targets: Sequence[int]) -> "Example":
        """What follows the last target is left out, since nothing depends on it."""
        cells = np.zeros(len(tokens), CELL)
        cells["token"], cells["target"] = tokens, targets
        scored = np.flatnonzero(cells["target"] != UNSCORED)
        return cls(cells[: scored[-1] + 1 if len(scored) else 0])

    @classmethod
    def predicting(cls, tokens: Sequence[int], is_supervised: Sequence[bool]) -> "Example":
        targets = np.where(is_supervised, tokens, UNSCORED)
        return cls.of(tokens[:-1], targets[1:].tolist())

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def is_scored(self) -> NDArray[np.bool_]:
        return self.cells["target"] != UNSCORED

    @property
    def positions(self) -> NDArray[np.int64]:
        """Each branch goes on from the trunk."""
        branches = self.cells["branch"]
        sizes = np.bincount(branches, minlength=1)
        sizes[0] = 0
        in_earlier_branches = sizes.cumsum() - sizes
        return np.arange(len(self)) - in_earlier_branches[branches]

    def with_scores(self, scores: Mapping[str, Sequence[float]]) -> "Example":
        """Each has a value for every scored cell."""
        extras = {name: np.zeros(len(self), np.float32) for name in scores}
        for name, values in scores.items():
            extras[name][self.is_scored] = values
        return replace(self, extras=extras)

    def unscored(self) -> "Example":
        cells = self.cells.copy()
        cells["target"] = UNSCORED
        return replace(self, cells=cells)

    def against(self, rejected: "Example") -> "Example":
        """A pair in which the opening that both sides share is computed once."""
        both = min(len(self), len(rejected))
        is_shared = (self.cells[:both] == rejected.cells[:both]) & ~self.is_scored[:both]
        trunk = int(np.append(is_shared, False).argmin())
        cells = np.concatenate([self.cells, rejected.cells[trunk:]])
        cells["branch"][trunk:], cells["branch"][len(self) :] = 1, 2
        extras = {
            name: np.concatenate([values, rejected.extras[name][trunk:]])
            for name, values in self.extras.items()
        }
        return Example(cells, extras)
