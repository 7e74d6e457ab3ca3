"""AdamW (https://arxiv.org/abs/1711.05101) on each rank's shards, by torch's fused kernel."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from bytelatent.core.built_ins import register_optimizer
from bytelatent.core.shards import local_shard
from bytelatent.optim.config import OptimConfig
from bytelatent.optim.groups import TrainedParameter
from bytelatent.optim.moments import MomentsByName, split_by_size
from bytelatent.optim.updater import Step, Updater, UpdaterSetup, clip


class _Hyperparameters(NamedTuple):
    """One call of the kernel has one set of these."""

    lr_ratio: float
    weight_decay: float
    beta1: float
    beta2: float
    epsilon: float

    @classmethod
    def of(cls, parameter: TrainedParameter, config: OptimConfig) -> "_Hyperparameters":
        return cls(
            parameter.adam_lr_ratio,
            parameter.adam_weight_decay,
            beta1=parameter.options.get("beta1", config.beta1),
            beta2=parameter.options.get("beta2", config.beta2_of(parameter.role.kind)),
            epsilon=parameter.options.get("epsilon", config.epsilon_of(parameter.role.kind)),
        )


@register_optimizer("adamw")
class AdamW(Updater):
    """It skips a refused update on the device, so the host never waits for that decision."""

    def __init__(self, parameters: Mapping[str, TrainedParameter], setup: UpdaterSetup) -> None:
        super().__init__(parameters, setup)
        self._steps = {
            name: torch.zeros((), dtype=torch.float32, device=setup.device) for name in parameters
        }
        alike: dict[_Hyperparameters, dict[str, TrainedParameter]] = defaultdict(dict)
        for name, parameter in parameters.items():
            alike[_Hyperparameters.of(parameter, setup.config)][name] = parameter
        self._moments = {
            hyperparameters: setup.new_moments(members, count=2)
            for hyperparameters, members in alike.items()
        }

    def update(self, step: Step) -> None:
        with_gradient = [each for each in self.parameters.values() if each.has_gradient]
        clip([each for each in with_gradient if not self._kernel_clips(each)], step)
        for hyperparameters, moments in self._moments.items():
            for bucket in moments.visit():
                for names in self._batches(bucket):
                    self._call_kernel(names, bucket, hyperparameters, step)

    def tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for moments in self._moments.values():
            for name, (mean, mean_square) in moments.stored.items():
                tensors[f"{name}.step"] = self._steps[name]
                tensors[f"{name}.exp_avg"] = mean
                tensors[f"{name}.exp_avg_sq"] = mean_square
        return tensors

    def _kernel_clips(self, parameter: TrainedParameter) -> bool:
        """Whether the fused kernel clips this gradient as it reads it, which saves a pass.

        Callbacks are promised clipped gradients, and the kernel does write them back. But it sees
        only a copy of a bf16 gradient, and it touches nothing when an outlier is refused.
        """
        is_in_fp32 = parameter.local_gradient.dtype == torch.float32
        return is_in_fp32 and self.setup.config.spikes.factor is None

    def _batches(self, bucket: MomentsByName) -> Iterator[list[str]]:
        """The parameters that have a gradient, in batches for one call of the kernel."""
        in_fp32, others = [], {}
        for name in bucket:
            if not self.parameters[name].has_gradient:
                continue
            gradient = self.parameters[name].local_gradient
            if gradient.dtype == torch.float32:
                in_fp32.append(name)
            else:
                others[name] = gradient
        if in_fp32:
            yield in_fp32
        # The others need a copy in fp32, which should stay small.
        yield from split_by_size(others)

    def _call_kernel(
        self, names: list[str], moments: MomentsByName, settings: _Hyperparameters, step: Step
    ) -> None:
        parameters = [self.parameters[name] for name in names]
        adamw(
            [local_shard(each.tensor) for each in parameters],
            _in_fp32([each.local_gradient for each in parameters]),
            exp_avgs=[moments[name][0] for name in names],
            exp_avg_sqs=[moments[name][1] for name in names],
            max_exp_avg_sqs=[],
            state_steps=[self._steps[name] for name in names],
            fused=True,
            # These two are meant for loss scaling. One divides the gradients, and the other
            # leaves everything as it is.
            grad_scale=step.clipping_divisor if self._kernel_clips(parameters[0]) else None,
            found_inf=step.is_refused,
            amsgrad=False,
            beta1=settings.beta1,
            beta2=settings.beta2,
            lr=step.lr * settings.lr_ratio,
            weight_decay=settings.weight_decay * step.decay_ratio,
            eps=settings.epsilon,
            maximize=False,
        )


def _in_fp32(gradients: list[Tensor]) -> list[Tensor]:
    """They all have one dtype."""
    if gradients[0].dtype == torch.float32:
        return gradients
    copies = [torch.empty_like(gradient, dtype=torch.float32) for gradient in gradients]
    torch._foreach_copy_(copies, gradients)
    return copies
