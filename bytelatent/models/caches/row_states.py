"""The recurrent states of rows that began at different times."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only

from bytelatent.core.transfers import to_device
from bytelatent.models.caches.cache import Recurrence


@dataclass(frozen=True, eq=False)
class RowStates:
    """One layer's states of some rows."""

    parts: list[Any]
    """One state for all rows. A user's mixer may have a state that grows with the text, and rows
    whose states differ in shape have one each."""
    rows: int

    def carry(self, run: Recurrence, inputs: Sequence[Tensor]) -> tuple[Tensor, "RowStates"]:
        """The output for `inputs` [rows, length, ...], and the states after them."""
        if len(self.parts) == 1:
            output, state = run(self.parts[0], *inputs)
            return output, RowStates([state], self.rows)
        results = [
            run(state, *(each[row : row + 1] for each in inputs))
            for row, state in enumerate(self.parts)
        ]
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs), RowStates(list(states), self.rows)

    def of_row(self, row: int) -> Any:
        """A copy, since a mixer may write to its state."""
        state, row = (self.parts[0], row) if len(self.parts) == 1 else (self.parts[row], 0)
        return tree_map_only(Tensor, lambda each: each[row : row + 1].clone(), state)


def gather_states(sources: Sequence[tuple[RowStates, int]]) -> RowStates:
    """A copy of the given row of each."""
    groups = list(dict.fromkeys(states for states, _ in sources))
    parts = [part for states in groups for part in states.parts]
    shape = _shape_of_a_row(parts[0])
    if any(_shape_of_a_row(part) != shape for part in parts[1:]):
        return RowStates([states.of_row(row) for states, row in sources], len(sources))

    starts = dict(zip(groups, accumulate([0, *(each.rows for each in groups)]), strict=False))
    order = torch.tensor([starts[states] + row for states, row in sources])

    def gather(*leaves: Any) -> Any:
        if not isinstance(leaves[0], Tensor):
            return leaves[0]
        joined = torch.cat(leaves) if len(leaves) > 1 else leaves[0]
        return joined[to_device(order, joined.device)]

    return RowStates([tree_map(gather, *parts)], len(sources))


def _shape_of_a_row(state: Any) -> object:
    leaves, structure = tree_flatten(state)
    return structure, [each.shape[1:] if isinstance(each, Tensor) else each for each in leaves]
