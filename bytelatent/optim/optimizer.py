"""Clipping, the schedule, fused AdamW and Muon, as one update."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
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
from bytelatent.optim.moments import (
    BucketedMoments,
    Moments,
    MomentsByName,
    ResidentMoments,
    split_by_size,
)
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

        self._slots = {
            name: _Slot(
                parameter,
                step=torch.zeros((), dtype=torch.float32, device=device),
                treatment=treatment_of(name, parameter, config, narrowing, hidden),
                share=0.0 if name in borrowed else 1 / count_copies(parameter),
            )
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }

        # One call of AdamW's kernel has one learning rate and one weight decay.
        alike: dict[Treatment, list[str]] = defaultdict(list)
        matrices = {}
        for name, slot in self._slots.items():
            if slot.treatment.is_orthogonal:
                matrices[name] = slot.parameter
            else:
                alike[slot.treatment].append(name)
        self._adamw_moments = [self._new_moments(names, count=2) for names in alike.values()]

        self._muon: tuple[Orthogonalizer, Moments] | None = None
        if config.name == "muon":
            orthogonalize = Orthogonalizer.of(
                matrices, config.muon.iterations, self._is_distributed
            )
            # Those of which this rank holds nothing come last.
            names = list(dict.fromkeys([*orthogonalize.names, *matrices]))
            self._muon = orthogonalize, self._new_moments(names, count=1)

    def _new_moments(self, names: list[str], count: int) -> Moments:
        parameters = {name: self._slots[name].parameter for name in names}
        dtype = DTYPES[self._config.moments_dtype]
        if names and (self._is_offloaded or dtype != torch.float32):
            return BucketedMoments(parameters, count, dtype, self._is_offloaded)
        return ResidentMoments(parameters, count)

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
        for moments in self._adamw_moments:
            for bucket in moments.visit():
                for names in self._batches(bucket):
                    self._apply_adamw(names, bucket, rate, is_refused, divisor)
        if self._muon is not None:
            self._apply_muon(*self._muon, rate, is_refused)
        figures = {name: self.guard.counts[name].clone() for name in ("skipped", "rollbacks")}
        for rule in self._rules:
            figures |= rule.update(is_refused)
        return {"grad_norm": norm, "lr": rate, **figures}

    def tensors(self) -> dict[str, Tensor]:
        """The live state, named `<parameter>.<field>`. Writing into it restores the optimizer."""
        if self._is_offloaded and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # the moments may be on their way to the host
        groups = self._adamw_moments + ([self._muon[1]] if self._muon else [])
        moments = {name: stored for group in groups for name, stored in group.stored.items()}
        tensors = self.guard.tensors()
        for name, slot in self._slots.items():
            tensors[f"{name}.step"] = slot.step
            for field, moment in zip(("exp_avg", "exp_avg_sq"), moments[name], strict=False):
                tensors[f"{name}.{field}"] = moment
        return tensors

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

    def _batches(self, bucket: MomentsByName) -> Iterator[list[str]]:
        """The parameters that have a gradient, in batches for one call of AdamW's kernel."""
        gradients = {
            name: self._slots[name].gradient
            for name in bucket
            if self._slots[name].parameter.grad is not None
        }
        if in_fp32 := [name for name, each in gradients.items() if each.dtype == torch.float32]:
            yield in_fp32
        # The others need a copy in fp32, which should stay small.
        yield from split_by_size(
            {name: each for name, each in gradients.items() if each.dtype != torch.float32}
        )

    def _apply_adamw(
        self,
        names: list[str],
        moments: MomentsByName,
        rate: float,
        is_refused: Tensor,
        divisor: Tensor | None,
    ) -> None:
        slots = [self._slots[name] for name in names]
        config, treatment = self._config, slots[0].treatment
        adamw(
            [local_shard(slot.parameter) for slot in slots],
            _in_fp32([slot.gradient for slot in slots]),
            exp_avgs=[moments[name][0] for name in names],
            exp_avg_sqs=[moments[name][1] for name in names],
            max_exp_avg_sqs=[],
            state_steps=[slot.step for slot in slots],
            fused=True,
            # These two are meant for loss scaling. One divides the gradients, and the other
            # leaves everything as it is.
            grad_scale=divisor if self._adamw_clips(slots[0]) else None,
            found_inf=is_refused,
            amsgrad=False,
            beta1=config.beta1,
            beta2=config.beta2,
            lr=rate * treatment.rate,
            weight_decay=config.weight_decay * treatment.decays / treatment.rate,
            eps=config.epsilon,
            maximize=False,
        )

    def _apply_muon(
        self, orthogonalize: Orthogonalizer, moments: Moments, rate: float, is_refused: Tensor
    ) -> None:
        step = rate * (1 - is_refused)
        kept = 1 - step * self._config.weight_decay
        directions = self._muon_directions(moments, is_refused.bool())
        for name, update in orthogonalize(directions, self._device):
            slot = self._slots[name]
            weight = local_shard(slot.parameter)
            weight.mul_(kept).addcmul_(update, step, value=-slot.treatment.rate)
        for _ in directions:  # Going on to the end stores the last bucket of moments.
            pass

    def _muon_directions(self, moments: Moments, is_refused: Tensor) -> Iterator[Tensor]:
        """Updates each matrix's running mean, and yields Nesterov's direction."""
        momentum = self._config.muon.momentum
        for bucket in moments.visit():
            for name, [mean] in bucket.items():
                # In place of a refused gradient, the mean itself leaves the mean as it is.
                gradient = mean.where(is_refused, self._slots[name].gradient.float())
                mean.lerp_(gradient, 1 - momentum)
                yield gradient.lerp_(mean, momentum)


def _in_fp32(gradients: list[Tensor]) -> list[Tensor]:
    """They all have one dtype."""
    if gradients[0].dtype == torch.float32:
        return gradients
    copies = [torch.empty_like(gradient, dtype=torch.float32) for gradient in gradients]
    torch._foreach_copy_(copies, gradients)
    return copies


def _divide(gradients: list[Tensor], divisor: Tensor) -> None:
    for dtype in {gradient.dtype for gradient in gradients}:
        alike = [gradient for gradient in gradients if gradient.dtype == dtype]
        # A GPU rounds the divisor in any case, and takes a whole list in one launch only if all
        # have its dtype.
        torch._foreach_div_(alike, divisor.to(dtype) if divisor.is_cuda else divisor)
