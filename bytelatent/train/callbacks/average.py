"""A running average of the weights, which checkpoints hold beside them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bytelatent.core.shards import local_shard
from bytelatent.train.loop import Callback, Loop


class RunningAverage(Callback):
    """After n steps it is the mean of the weights of each, weighted by decay^(n - step).

    The initial weights have no part in it, as in Adam's correction of its moments.
    """

    def __init__(self, decay: float) -> None:
        self._decay = decay
        self._means: dict[str, Tensor] = {}
        self._total_weight = torch.zeros((), dtype=torch.float64)

    def on_start(self, loop: Loop) -> None:
        self._means = self._means or {
            name: torch.zeros_like(parameter, requires_grad=False)
            for name, parameter in loop.model.named_parameters()
            if parameter.requires_grad
        }

    @torch.no_grad()
    def after_step(self, loop: Loop) -> None:
        self._total_weight.mul_(self._decay).add_(1)
        parameters = dict(loop.model.named_parameters())
        means = [local_shard(mean) for mean in self._means.values()]
        weights = [local_shard(parameters[name]) for name in self._means]
        if means:
            torch._foreach_lerp_(means, weights, 1 / float(self._total_weight))

    def saved_tensors(self) -> Mapping[str, Tensor]:
        return self._means | {"total_weight": self._total_weight}
