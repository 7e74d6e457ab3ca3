"""Adagrad (https://jmlr.org/papers/v12/duchi11a.html) for tables, whose rows are rarely met."""

from collections.abc import Mapping

from torch import Tensor

from bytelatent.core.built_ins import register_optimizer
from bytelatent.core.shards import local_shard
from bytelatent.optim.groups import TrainedParameter
from bytelatent.optim.updater import Step, Updater, UpdaterSetup, clip


@register_optimizer("sparse_adagrad")
class SparseAdagrad(Updater):
    """An entry whose gradient is 0 stays as it is, and so does its state. For the others:

    squares = beta2 * squares + gradient ** 2
    weight -= lr * (gradient / (sqrt(squares) + epsilon) + weight_decay * weight)

    A rare token thus takes large steps, and a frequent one settles at sqrt(1 - beta2) of the rate.
    """

    def __init__(self, parameters: Mapping[str, TrainedParameter], setup: UpdaterSetup) -> None:
        super().__init__(parameters, setup)
        self._squares = setup.new_moments(parameters, count=1)

    def update(self, step: Step) -> None:
        clip(self.parameters.values(), step)
        is_applied = step.is_refused == 0
        for bucket in self._squares.visit():
            for name, [squares] in bucket.items():
                parameter = self.parameters[name]
                if not parameter.has_gradient:
                    continue
                weight, gradient = local_shard(parameter.tensor), parameter.local_gradient
                # A GPU would have to tell the host how many rows were met, so it visits all.
                if not (weight.is_cpu and weight.ndim == 2):
                    self._move(parameter, weight, squares, gradient.where(is_applied, 0), step)
                elif is_applied:
                    rows = gradient.any(dim=1).nonzero()[:, 0]
                    met = [each.index_select(0, rows) for each in (weight, squares, gradient)]
                    self._move(parameter, met[0], met[1], met[2], step)
                    weight.index_copy_(0, rows, met[0])
                    squares.index_copy_(0, rows, met[1])

    def tensors(self) -> dict[str, Tensor]:
        return {f"{name}.sum_sq": squares for name, [squares] in self._squares.stored.items()}

    def _move(
        self,
        parameter: TrainedParameter,
        weight: Tensor,
        squares: Tensor,
        gradient: Tensor,
        step: Step,
    ) -> None:
        """Changes `weight` and `squares` in place."""
        config, gradient = self.setup.config, gradient.float()
        beta2 = parameter.options.get("beta2", config.beta2_of(parameter.role.kind))
        epsilon = parameter.options.get("epsilon", config.epsilon_of(parameter.role.kind))
        lr = step.lr * parameter.adam_lr_ratio
        is_met = gradient.sign().abs_()  # 1.0 or 0.0

        squares.addcmul_(squares, is_met, value=beta2 - 1).addcmul_(gradient, gradient)
        if parameter.weight_decay:
            decay = parameter.adam_weight_decay * step.decay_ratio
            weight.addcmul_(weight, is_met, value=-lr * decay)
        weight.addcdiv_(gradient, squares.sqrt().add_(epsilon), value=-lr)
