"""Clipping, the schedule and fused AdamW, as one update."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from bytelatent.core.precision import DTYPES
from bytelatent.core.shards import count_copies, local_shard
from bytelatent.optim.config import OptimConfig
from bytelatent.optim.guard import Guard
from bytelatent.optim.schedule import learning_rate


class Rule(Protocol):
    """Learns from what it saw in an update's forward passes, rather than from gradients."""

    def forget(self) -> None: ...

    def update(self, is_refused: Tensor) -> Mapping[str, Tensor]:
        """Changes nothing if the update is refused. Returns figures for the log."""


@dataclass(frozen=True)
class _Slot:
    parameter: Tensor
    step: Tensor
    moments: tuple[Tensor, Tensor]
    decays: bool
    share: float
    """How much of this rank's gradient counts toward the norm, which other ranks may hold too."""

    @property
    def gradient(self) -> Tensor:
        assert self.parameter.grad is not None
        return local_shard(self.parameter.grad)


class Optimizer:
    """Works on each rank's own shards, so it is the same under every layout."""

    def __init__(
        self,
        config: OptimConfig,
        model: nn.Module,
        steps: int,
        *,
        offload: bool = False,
        borrowed: Collection[str] = (),
        rules: Sequence[Rule] = (),
    ) -> None:
        """`borrowed` names the parameters that another stage of a pipeline has too, and counts."""
        self._config, self._steps = config, steps
        self._device = device = next(model.parameters()).device
        self._is_distributed = isinstance(next(model.parameters()), DTensor)
        self.guard = Guard(config.spikes, device)
        self._is_offloaded, self._rules = offload, rules

        def moment(parameter: Tensor) -> Tensor:
            return torch.zeros_like(
                parameter,
                dtype=DTYPES[config.moments_dtype],
                device="cpu" if offload else device,
                pin_memory=offload and device.type == "cuda",
            )

        self._slots = {
            name: _Slot(
                parameter,
                torch.zeros((), dtype=torch.float32, device=device),
                (moment(parameter), moment(parameter)),
                decays=config.decay_vectors or parameter.ndim > 1,
                share=0.0 if name in borrowed else 1 / count_copies(parameter),
            )
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }

    def zero_grad(self) -> None:
        for slot in self._slots.values():
            slot.parameter.grad = None
        for rule in self._rules:
            rule.forget()

    @torch.no_grad()
    def update(self, done: int) -> Mapping[str, Tensor | float]:
        """Applies the update that follows `done` others. Returns its figures for the log."""
        slots = [slot for slot in self._slots.values() if slot.parameter.grad is not None]
        norm = self._norm(slots)
        if self._config.clip is not None and slots:
            factor = (self._config.clip / (norm + 1e-6)).clamp(max=1.0)
            torch._foreach_mul_([slot.gradient for slot in slots], factor)
        rate = learning_rate(self._config, done, self._steps)
        is_refused = self.guard.refuses(norm).float()
        for together in self._batches(slots):
            self._apply(together, rate, is_refused)
        figures = {name: self.guard.counts[name].clone() for name in ("skipped", "rollbacks")}
        for rule in self._rules:
            figures |= rule.update(is_refused)
        return {"grad_norm": norm, "lr": rate, **figures}

    def tensors(self) -> dict[str, Tensor]:
        """The live state, named `<parameter>.<field>`. Writing into it restores the optimizer."""
        if self._is_offloaded and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # the moments may be on their way to the host
        return self.guard.tensors() | {
            f"{name}.{field}": tensor
            for name, slot in self._slots.items()
            for field, tensor in zip(
                ("step", "exp_avg", "exp_avg_sq"), (slot.step, *slot.moments), strict=True
            )
        }

    def _norm(self, slots: list[_Slot]) -> Tensor:
        """Of the whole model's gradient. Every rank gets the same bits, and so decides the same."""
        square = torch.zeros((), device=self._device)
        for share in sorted({slot.share for slot in slots} - {0.0}):
            gradients = [slot.gradient for slot in slots if slot.share == share]
            norms = torch._foreach_norm(gradients, 2, dtype=torch.float32)
            square += share * torch.stack(norms).square().sum()
        if self._is_distributed:
            dist.all_reduce(square)
        return square.sqrt()

    def _batches(self, slots: list[_Slot]) -> Iterator[list[_Slot]]:
        """What needs an fp32 copy on the device goes alone, so that the copy stays small."""
        stored = {t.dtype for slot in slots for t in (slot.gradient, slot.moments[0])}
        if self._is_offloaded or stored != {torch.float32}:
            yield from ([slot] for slot in slots)
            return
        for decays in sorted({slot.decays for slot in slots}):
            yield [slot for slot in slots if slot.decays == decays]

    def _apply(self, slots: list[_Slot], rate: float, is_refused: Tensor) -> None:
        config = self._config
        stored = [local_shard(moment) for slot in slots for moment in slot.moments]
        working = [
            moment.to(self._device, non_blocking=True, copy=self._is_offloaded).float()
            for moment in stored
        ]
        adamw(
            [local_shard(slot.parameter) for slot in slots],
            [slot.gradient.float() for slot in slots],
            exp_avgs=working[::2],
            exp_avg_sqs=working[1::2],
            max_exp_avg_sqs=[],
            state_steps=[slot.step for slot in slots],
            fused=True,
            found_inf=is_refused,  # the switch for loss scaling, which leaves all state as it is
            amsgrad=False,
            beta1=config.beta1,
            beta2=config.beta2,
            lr=rate,
            weight_decay=config.weight_decay * slots[0].decays,
            eps=config.epsilon,
            maximize=False,
        )
        for moment, updated in zip(stored, working, strict=True):
            if updated is not moment:
                moment.copy_(updated.to(moment.dtype), non_blocking=True)
