"""An optimizer: Lion (https://arxiv.org/abs/2302.06675), which steps by a momentum's sign.

python -m apps.train +experiment=debug 'plugins=[examples/lion.py]' optim.name=lion optim.lr=1e-3
"""

from collections.abc import Iterable
from typing import Any

import torch

import bytelatent as bl


@bl.register_optimizer("lion")
class Lion(torch.optim.Optimizer):
    """It treats each number by itself, so a rank's shards are all that it needs to see."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        weight_decay: float,
        beta1: float = 0.9,
        beta2: float = 0.99,
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "beta1": beta1, "beta2": beta2}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                direction = weight.grad.lerp(state["momentum"], group["beta1"]).sign()
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(direction, alpha=-group["lr"])
                state["momentum"].lerp_(weight.grad, 1 - group["beta2"])
