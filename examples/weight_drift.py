"""A callback: logs the weights' norm, and how far they have moved from where they began.

python -m apps.train +experiment=debug 'plugins=[examples/weight_drift.py]' \\
    'callbacks=[{name:weight_drift,match:"*attention*"}]'
"""

from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

import bytelatent as bl


@bl.register_callback("weight_drift")
class WeightDrift(bl.Callback):
    def __init__(self, match: str = "*") -> None:
        self.match = match
        self.first_weights: dict[str, Tensor] = {}

    def on_start(self, loop: Any) -> None:
        for name, weight in loop.model.named_parameters():
            if fnmatchcase(name, self.match):
                self.first_weights[name] = weight.detach().clone()

    def saved_tensors(self) -> dict[str, Tensor]:
        """Checkpoints hold these, so after a resume they are still the run's first weights."""
        return self.first_weights

    @torch.no_grad()
    def after_step(self, loop: Any) -> None:
        weights = dict(loop.model.named_parameters())
        squares, drifts = [], []
        for name, first in self.first_weights.items():
            squares.append(weights[name].square().sum())
            drifts.append((weights[name] - first).square().sum())
        # On several ranks these are distributed tensors, which add up over the shards.
        loop.log(weight_norm=torch.stack(squares).sum().sqrt())
        loop.log(weight_drift=torch.stack(drifts).sum().sqrt())
