"""What `Optimizer` asks of the rule that updates a share of the parameters."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bytelatent.core.precision import DTYPES
from bytelatent.core.protocols import StoredTensors
from bytelatent.optim.config import OptimConfig
from bytelatent.optim.groups import TrainedParameter
from bytelatent.optim.moments import BucketedMoments, Moments, ResidentMoments


@dataclass(frozen=True)
class UpdaterSetup:
    config: OptimConfig
    device: torch.device
    is_distributed: bool
    offloads: bool
    """The state is to be kept in the host's memory."""
    seed: int
    steps: int = 1
    """Of the whole run, for schedules."""

    def new_moments(self, parameters: Mapping[str, TrainedParameter], count: int) -> Moments:
        """`count` tensors of zeros for each parameter, where and as the config wants them kept."""
        tensors = {name: each.tensor for name, each in parameters.items()}
        dtype = DTYPES[self.config.moments_dtype]
        if tensors and (self.offloads or dtype != torch.float32):
            return BucketedMoments(tensors, count, dtype, self.offloads)
        return ResidentMoments(tensors, count)


class Step(NamedTuple):
    """One update. Its tensors are single numbers on the device."""

    number: int
    lr: float
    is_refused: Tensor
    """1.0 if the update is to be skipped, and otherwise 0.0."""
    clipping_divisor: Tensor | None
    """The gradients are yet to be divided by it."""
    decay_ratio: float = 1.0
    """Multiplies every weight decay."""


class Updater(ABC):
    """Every rank has one for each optimizer of the run, even where it has no parameters for it."""

    def __init__(self, parameters: Mapping[str, TrainedParameter], setup: UpdaterSetup) -> None:
        self.parameters = parameters
        self.setup = setup

    @abstractmethod
    def update(self, step: Step) -> None:
        """Clips the gradients in place, since callbacks may read them, and moves the weights."""

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """The state for a checkpoint, named `<parameter>.<field>`."""

    def restore(self, stored: StoredTensors) -> None:
        stored.fill(self.tensors())


def clip(parameters: Iterable[TrainedParameter], step: Step) -> None:
    if (divisor := step.clipping_divisor) is None:
        return
    gradients = [each.local_gradient for each in parameters if each.has_gradient]
    for dtype in {gradient.dtype for gradient in gradients}:
        alike = [gradient for gradient in gradients if gradient.dtype == dtype]
        # A GPU rounds the divisor in any case, and takes a whole list in one launch only if all
        # have its dtype.
        torch._foreach_div_(alike, divisor.to(dtype) if divisor.is_cuda else divisor)
