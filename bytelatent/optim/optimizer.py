"""Clipping, the schedule and fused AdamW, as one update."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from bytelatent.core.shards import local_shard
from bytelatent.optim.config import OptimConfig
from bytelatent.optim.guard import Guard
from bytelatent.optim.schedule import learning_rate


class Optimizer:
    def __init__(self, config: OptimConfig, model: nn.Module, steps: int) -> None:
        self._config, self._steps = config, steps
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._adamw = torch.optim.AdamW(
            self._parameters.values(),
            betas=(config.beta1, config.beta2),
            eps=config.epsilon,
            weight_decay=config.weight_decay,
            fused=True,
        )
        self.guard = Guard(config.spikes, next(model.parameters()).device)
        # Made now rather than at the first update, so that a checkpoint has somewhere to load.
        for parameter in self._parameters.values():
            self._adamw.state[parameter] = {
                "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    def zero_grad(self) -> None:
        self._adamw.zero_grad()

    def update(self, done: int) -> Mapping[str, Tensor | float]:
        """Applies the update that follows `done` others. Returns its figures for the log."""
        gradients = [p.grad for p in self._parameters.values() if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        if isinstance(norm, DTensor):
            norm = norm.full_tensor()
        if self._config.clip is not None:
            shards = [local_shard(gradient) for gradient in gradients]
            torch._foreach_mul_(shards, (self._config.clip / (norm + 1e-6)).clamp(max=1.0))
        rate = learning_rate(self._config, done, self._steps)
        for group in self._adamw.param_groups:
            group["lr"] = rate
        # The fused kernel's switch for loss scaling, which leaves all state as it is.
        self._adamw.found_inf = self.guard.refuses(norm).float()  # type: ignore[attr-defined]
        self._adamw.step()
        counts = {name: self.guard.counts[name].clone() for name in ("skipped", "rollbacks")}
        return {"grad_norm": norm, "lr": rate, **counts}

    def tensors(self) -> dict[str, Tensor]:
        """The live state, named `<parameter>.<field>`. Writing into it restores the optimizer."""
        return self.guard.tensors() | {
            f"{name}.{field}": tensor
            for name, parameter in self._parameters.items()
            for field, tensor in self._adamw.state[parameter].items()
        }
