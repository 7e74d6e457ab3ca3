"""Clipping, the schedule, fused AdamW and Muon, as one update."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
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
from bytelatent.optim.muon import Orthogonalizer
from bytelatent.optim.schedule import learning_rate
from bytelatent.optim.treatment import Treatment, treatment_of


class Rule(Protocol):
    """Learns from what it saw in an update's forward passes, rather than from gradients."""

    def forget(self) -> None: ...

    def update(self, is_refused: Tensor) -> Mapping[str, Tensor]:
        """Changes nothing if the update is refused. Returns figures for the log."""


@dataclass(frozen=True)
class _Slot:
    parameter: Tensor
    step: Tensor
    moments: tuple[Tensor, ...]
    treatment: Treatment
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
        narrowing: float = 1.0,
        hidden: Collection[str] = (),
        offload: bool = False,
        borrowed: Collection[str] = (),
        rules: Sequence[Rule] = (),
    ) -> None:
        """`borrowed` names the parameters that another stage of a pipeline has too, and counts.

        `narrowing` and `hidden` are as for `treatment_of`.
        """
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

        def slot(name: str, parameter: Tensor) -> _Slot:
            treatment = treatment_of(name, parameter, config, narrowing, hidden)
            return _Slot(
                parameter,
                torch.zeros((), dtype=torch.float32, device=device),
                tuple(moment(parameter) for _ in range(2 - treatment.is_orthogonal)),
                treatment,
                share=0.0 if name in borrowed else 1 / count_copies(parameter),
            )

        learning = (each for each in model.named_parameters() if each[1].requires_grad)
        self._slots = {name: slot(name, parameter) for name, parameter in learning}
        self._orthogonalize = None
        if config.name == "muon":
            own = {n: s.parameter for n, s in self._slots.items() if s.treatment.is_orthogonal}
            self._orthogonalize = Orthogonalizer.of(
                own, config.muon.iterations, self._is_distributed
            )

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
        rate = learning_rate(self._config, done, self._steps)
        is_refused = self.guard.refuses(norm).float()
        divisor = self._clipping_divisor(norm)
        if divisor is not None:
            _divide([slot.gradient for slot in slots if not self._adamw_clips(slot)], divisor)
        for together in self._batches([s for s in slots if not s.treatment.is_orthogonal]):
            grad_scale = divisor if self._adamw_clips(together[0]) else None
            self._apply_adamw(together, rate, is_refused, grad_scale)
        if self._orthogonalize is not None:
            self._apply_muon(self._orthogonalize, rate, is_refused)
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
                ("step", "exp_avg", "exp_avg_sq"), (slot.step, *slot.moments), strict=False
            )
        }

    def _norm(self, slots: list[_Slot]) -> Tensor:
        """Of the whole model's gradient. Every rank gets the same bits, and so decides the same."""
        squares = []
        for share in sorted({slot.share for slot in slots} - {0.0}):
            gradients = [slot.gradient for slot in slots if slot.share == share]
            norms = torch._foreach_norm(gradients, 2, dtype=torch.float32)
            square = torch.stack(norms).square().sum()
            squares.append(square if share == 1 else share * square)
        total = reduce(torch.add, squares) if squares else torch.zeros((), device=self._device)
        if self._is_distributed:
            dist.all_reduce(total)
        return total.sqrt()

    def _clipping_divisor(self, norm: Tensor) -> Tensor | None:
        """Dividing the gradients by it brings their norm down to `optim.clip`."""
        if self._config.clip is None:
            return None
        return ((norm + 1e-6) / self._config.clip).clamp(min=1.0)

    def _adamw_clips(self, slot: _Slot) -> bool:
        """Whether the fused kernel clips this gradient as it reads it, which saves a pass.

        Callbacks are promised clipped gradients, and the kernel does write them back. But it sees
        only a copy of a bf16 gradient, and it touches nothing when an outlier is refused.
        """
        return (
            not slot.treatment.is_orthogonal
            and slot.gradient.dtype == torch.float32
            and self._config.spikes.factor is None
        )

    def _batches(self, slots: list[_Slot]) -> Iterator[list[_Slot]]:
        """What needs an fp32 copy on the device goes alone, so that the copy stays small."""
        stored = {t.dtype for slot in slots for t in (slot.gradient, slot.moments[0])}
        if self._is_offloaded or stored != {torch.float32}:
            yield from ([slot] for slot in slots)
            return
        for treatment in sorted({slot.treatment for slot in slots}):
            yield [slot for slot in slots if slot.treatment == treatment]

    @contextmanager
    def _moments_of(self, slots: list[_Slot]) -> Iterator[list[Tensor]]:
        """In fp32 and on the device, to be changed in place."""
        stored = [local_shard(moment) for slot in slots for moment in slot.moments]
        working = [
            moment.to(self._device, non_blocking=True, copy=self._is_offloaded).float()
            for moment in stored
        ]
        yield working
        for moment, updated in zip(stored, working, strict=True):
            if updated is not moment:
                moment.copy_(updated.to(moment.dtype), non_blocking=True)

    def _apply_adamw(
        self, slots: list[_Slot], rate: float, is_refused: Tensor, grad_scale: Tensor | None
    ) -> None:
        config, treatment = self._config, slots[0].treatment
        with self._moments_of(slots) as moments:
            adamw(
                [local_shard(slot.parameter) for slot in slots],
                [slot.gradient.float() for slot in slots],
                exp_avgs=moments[::2],
                exp_avg_sqs=moments[1::2],
                max_exp_avg_sqs=[],
                state_steps=[slot.step for slot in slots],
                fused=True,
                grad_scale=grad_scale,
                found_inf=is_refused,  # the switch for loss scaling, which leaves all as it is
                amsgrad=False,
                beta1=config.beta1,
                beta2=config.beta2,
                lr=rate * treatment.rate,
                weight_decay=config.weight_decay * treatment.decays / treatment.rate,
                eps=config.epsilon,
                maximize=False,
            )

    def _apply_muon(self, orthogonalize: Orthogonalizer, rate: float, is_refused: Tensor) -> None:
        config, momentum, refused = self._config, self._config.muon.momentum, is_refused.bool()

        def direction_of(name: str) -> Tensor:
            with self._moments_of([slot := self._slots[name]]) as [mean]:
                gradient = mean.where(refused, slot.gradient.float())  # which leaves it as it is
                return gradient.lerp_(mean.lerp_(gradient, 1 - momentum), momentum)

        updates = orthogonalize(direction_of, self._device)
        step = rate * (1 - is_refused)
        kept = 1 - step * config.weight_decay
        for name, update in updates:
            slot = self._slots[name]
            local_shard(slot.parameter).mul_(kept).addcmul_(
                update, step, value=-slot.treatment.rate
            )


def _divide(gradients: list[Tensor], divisor: Tensor) -> None:
    for dtype in {gradient.dtype for gradient in gradients}:
        alike = [gradient for gradient in gradients if gradient.dtype == dtype]
        # A GPU rounds the divisor in any case, and takes a whole list in one launch only if all
        # have its dtype.
        torch._foreach_div_(alike, divisor.to(dtype) if divisor.is_cuda else divisor)
