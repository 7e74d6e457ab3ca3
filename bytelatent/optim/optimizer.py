"""One update: the gradient's norm, the schedule, the guard against spikes, and each optimizer."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import reduce
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from bytelatent.core.built_ins import OPTIMIZERS
from bytelatent.core.protocols import StoredTensors
from bytelatent.core.roles import parameter_roles
from bytelatent.core.shards import count_copies
from bytelatent.optim.config import OptimConfig
from bytelatent.optim.groups import TrainedParameter, assign_groups
from bytelatent.optim.guard import Guard
from bytelatent.optim.schedule import learning_rate, weight_decay_ratio
from bytelatent.optim.torch_optimizers import updater_for
from bytelatent.optim.updater import Step, Updater, UpdaterSetup


class Rule(Protocol):
    """Learns from what it saw in an update's forward passes, rather than from gradients."""

    def forget(self) -> None: ...

    def update(self, is_refused: Tensor) -> Mapping[str, Tensor]:
        """Changes nothing if the update is refused. Returns metrics for the log."""


class Optimizer:
    """Shares a model's parameters out among the optimizers that the config names.

    The result is the same under every layout.
    """

    def __init__(
        self,
        config: OptimConfig,
        model: nn.Module,
        steps: int,
        *,
        width_ratio: float = 1.0,
        offload: bool = False,
        borrowed: Collection[str] = (),
        rules: Sequence[Rule] = (),
        seed: int = 0,
        rows_in: Callable[[int], int] = lambda updates: updates,
    ) -> None:
        """Collective. `width_ratio` is muP's base width over the model's.

        `borrowed` names the parameters that another stage of a pipeline has too, and counts.
        `rows_in` gives the rows of so many first updates, where these differ in size.
        """
        self._config = config
        self._steps = steps
        self._rules = rules
        self._rows_in = rows_in
        first = next(model.parameters())
        self._setup = UpdaterSetup(
            config, first.device, isinstance(first, DTensor), offload, seed, steps
        )
        self.guard = Guard(config.spikes, first.device)

        self._parameters = assign_groups(model, parameter_roles(model), config, width_ratio)
        # Other ranks may hold the same gradient, and together they must count it once.
        self._shares_of_norm = {
            name: 0.0 if name in borrowed else 1 / count_copies(parameter.tensor)
            for name, parameter in self._parameters.items()
        }
        self._updaters = [self._build_updater(name) for name in config.optimizer_names]

    def zero_grad(self) -> None:
        for parameter in self._parameters.values():
            parameter.tensor.grad = None
        for rule in self._rules:
            rule.forget()

    @torch.no_grad()
    def update(self, done: int) -> Mapping[str, Tensor | float]:
        """Applies the update that follows `done` others. Returns its metrics for the log."""
        norm = self._gradient_norm()
        lr = learning_rate(self._config, done, self._steps)
        is_refused = self.guard.refuses(norm).float()
        step = Step(done, lr, is_refused, self._clipping_divisor(norm), self._decay_ratio(done))
        for updater in self._updaters:
            updater.update(step)

        metrics = {name: self.guard.counts[name].clone() for name in ("skipped", "rollbacks")}
        for rule in self._rules:
            metrics |= rule.update(is_refused)
        return {"grad_norm": norm, "lr": lr, **metrics}

    def tensors(self) -> dict[str, Tensor]:
        """The state for a checkpoint, named `<parameter>.<field>`."""
        self._wait_for_offloaded_state()
        tensors = self.guard.tensors()
        for updater in self._updaters:
            tensors |= updater.tensors()
        return tensors

    def restore(self, stored: StoredTensors) -> None:
        self._wait_for_offloaded_state()
        stored.fill(self.guard.tensors())
        for updater in self._updaters:
            updater.restore(stored)

    def _decay_ratio(self, done: int) -> float:
        if self._config.weight_decay_schedule is None:
            return 1.0
        return weight_decay_ratio(self._config, self._rows_in(done) / self._rows_in(self._steps))

    def _build_updater(self, name: str) -> Updater:
        own: dict[str, TrainedParameter] = {
            key: parameter
            for key, parameter in self._parameters.items()
            if parameter.optimizer == name
        }
        optimizer = OPTIMIZERS.find(name, "optim.name")
        if issubclass(optimizer, Updater):
            return optimizer(own, self._setup)
        return updater_for(name, own, self._setup)

    def _wait_for_offloaded_state(self) -> None:
        """It may still be on its way to the host."""
        if self._setup.offloads and self._setup.device.type == "cuda":
            torch.cuda.synchronize(self._setup.device)

    def _gradient_norm(self) -> Tensor:
        """Of the whole model. Every rank gets the same bits, and so decides the same."""
        by_share: dict[float, list[Tensor]] = {}
        for name, parameter in self._parameters.items():
            if parameter.has_gradient and (share := self._shares_of_norm[name]):
                by_share.setdefault(share, []).append(parameter.local_gradient)
        squares = []
        for share in sorted(by_share):
            norms = torch._foreach_norm(by_share[share], 2, dtype=torch.float32)
            square = torch.stack(norms).square().sum()
            squares.append(square if share == 1 else share * square)
        total = (
            reduce(torch.add, squares) if squares else torch.zeros((), device=self._setup.device)
        )
        if self._setup.is_distributed:
            dist.all_reduce(total)
        return total.sqrt()

    def _clipping_divisor(self, norm: Tensor) -> Tensor | None:
        """Dividing the gradients by it brings their norm down to `optim.clip`."""
        if self._config.clip is None:
            return None
        return ((norm + 1e-6) / self._config.clip).clamp(min=1.0)
