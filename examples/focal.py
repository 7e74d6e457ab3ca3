"""An objective: the focal loss (https://arxiv.org/abs/1708.02002), which spares easy tokens.

python -m apps.train +experiment=debug 'plugins=[examples/focal.py]' objective.name=focal \\
    objective.options.gamma=1
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

import bytelatent as bl


@bl.register_objective("focal")
class Focal(bl.Objective):
    def __init__(self, gamma: float = 2.0) -> None:
        self.gamma = gamma

    @property
    def weights(self) -> Mapping[str, float]:
        """The cross-entropy has no weight, so it is only logged."""
        return {"focal": 1.0}

    def counts(self, batch: bl.Batch) -> dict[str, float]:
        """The loop divides each sum by its count over the whole global batch."""
        tokens = batch.loss_weights.sum().item()
        return {"focal": tokens, "cross_entropy": tokens}

    def sums(self, batch: bl.Batch, head: Any, hidden: Tensor) -> dict[str, Tensor]:
        """hidden: [rows, length, dim]. `select` keeps the n positions that have weight."""
        log_probs = head.log_probs(batch.select(hidden), batch.select(batch.targets))  # [n]
        # For a gamma below 1, the power has no gradient at 0.
        difficulty = (1 - log_probs.exp()).clamp(min=1e-6) ** self.gamma
        return {"focal": -(difficulty * log_probs).sum(), "cross_entropy": -log_probs.sum()}
