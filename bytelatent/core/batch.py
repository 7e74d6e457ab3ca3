"""The one batch."""

from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from bytelatent.core.transfers import to_device, to_device_keeping_original


@dataclass(frozen=True)
class SoftTargets:
    """A distribution for each weighted position, as another model's hidden states and its head.

    They are on the device already. Their logits would be far larger, so the head forms them.
    """

    hidden: Tensor
    """[n, that model's dim]."""
    weight: Tensor
    """A row for each of those that this rank holds of the trained model's head."""
    bias: Tensor | None
    softcap: float | None
    vocab_size: int
    """The ids that both models have. Any rows beyond are padding."""


@dataclass(frozen=True)
class Batch:
    """The rows of one forward pass. Tensors are [rows, length] unless said otherwise."""

    tokens: Tensor
    targets: Tensor
    """Already shifted: `targets[r, t]` is predicted from `tokens[r, :t + 1]`."""
    loss_weights: Tensor
    positions: Tensor
    row_ids: Tensor
    """[rows]: each row's number in the whole run, the same under every layout."""
    segment_ids: Tensor | None = None
    """Attention stays within a run of equal ids. None lets it span the row."""
    branch_ids: Tensor | None = None
    """Branch 0 is a prefix that all branches see. The others do not see each other."""
    extras: dict[str, Tensor] = field(default_factory=dict)
    """What only some objectives read."""
    scored: Tensor | None = None
    """[n]: flat indices of the weighted positions. `to` finds them before leaving the host."""
    lengths: Tensor | None = None
    """[rows]: the tokens before each row's padding. None where there is no padding."""
    model_inputs: dict[str, Tensor] = field(default_factory=dict)
    """What only some models read, as keywords of their forward pass."""
    soft_targets: SoftTargets | None = None

    def to(self, device: torch.device) -> Self:
        move = partial(to_device, device=device)
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        values["scored"] = self._find_scored()
        if self.segment_ids is not None:  # xformers counts the documents on the host
            values["segment_ids"] = to_device_keeping_original(self.segment_ids, device)
        moved: dict[str, Any] = {
            name: move(value) for name, value in values.items() if isinstance(value, Tensor)
        }
        return replace(
            self,
            extras={name: move(tensor) for name, tensor in self.extras.items()},
            model_inputs={name: move(tensor) for name, tensor in self.model_inputs.items()},
            **moved,
        )

    def select(self, values: Tensor) -> Tensor:
        """[rows, length, ...] -> [n, ...]: the positions where the loss has weight."""
        scored = self._find_scored() if self.scored is None else self.scored
        if len(scored) == self.loss_weights.numel():  # All of them, so no copy is needed.
            return values.flatten(0, 1)
        return values.flatten(0, 1).index_select(0, scored)

    def _find_scored(self) -> Tensor:
        return self.loss_weights.flatten().nonzero().squeeze(1)
