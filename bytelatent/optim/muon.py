"""Muon (https://kellerjordan.github.io/posts/muon/): momentum, made orthogonal.

Its updates are scaled to the size of AdamW's, as in https://arxiv.org/abs/2502.16982.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from bytelatent.core.built_ins import register_optimizer
from bytelatent.core.shards import local_shard
from bytelatent.optim.groups import TrainedParameter
from bytelatent.optim.updater import Step, Updater, UpdaterSetup, clip
from bytelatent.optim.whole_matrices import WholeMatrices

# Jordan's coefficients, which trade exactness for a steep rise at 0.
_A, _B, _C = 3.4445, -4.775, 2.0315


def orthogonalized(matrices: Tensor, iterations: int) -> Tensor:
    """[..., rows, columns], with singular values near 1, by the Newton-Schulz iteration."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalized(matrices.mT, iterations).mT
    x = matrices.reshape(-1, *matrices.shape[-2:])
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(iterations):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
        x = torch.baddbmm(x, polynomial, x, beta=_A)
    return x.view(matrices.shape)


@register_optimizer("muon")
class Muon(Updater):
    """The momentum stays sharded. Only the direction of an update is brought together."""

    only_hidden_matrices = True

    def __init__(self, parameters: Mapping[str, TrainedParameter], setup: UpdaterSetup) -> None:
        super().__init__(parameters, setup)
        self._matrices = WholeMatrices(parameters, setup.is_distributed, setup.device)
        # The momenta are visited in the order in which their matrices travel. Those of which this
        # rank holds nothing come last.
        travelling = [
            matrix.name for each in self._matrices.rounds for matrix in self._matrices.held(each)
        ]
        in_order = {name: parameters[name] for name in [*travelling, *parameters]}
        self._momenta = setup.new_moments(in_order, count=1)

    def update(self, step: Step) -> None:
        clip(self.parameters.values(), step)
        lr = step.lr * (1 - step.is_refused)
        # What the weight decay leaves of a weight, by the product of its group's ratio and decay.
        decays = {each.lr_ratio * each.weight_decay for each in self.parameters.values()}
        kept = {decay: 1 - lr * decay for decay in decays}

        dtype = torch.bfloat16 if self.setup.device.type == "cuda" else torch.float32
        directions = self._directions(step.is_refused.bool())
        for matrices in self._matrices.rounds:
            parts = {
                each.name: next(directions).to(dtype) for each in self._matrices.held(matrices)
            }
            wholes = self._matrices.gather(matrices, parts, dtype)
            updates = [orthogonalized(each, self.setup.config.muon.iterations) for each in wholes]
            for name, update in self._matrices.scatter(matrices, updates, dtype).items():
                parameter = self.parameters[name]
                weight = local_shard(parameter.tensor)
                weight.mul_(kept[parameter.lr_ratio * parameter.weight_decay])
                weight.addcmul_(update, lr, value=-self._scale_of(parameter))
        for _ in directions:  # Going on to the end stores the last bucket of momenta.
            pass

    def tensors(self) -> dict[str, Tensor]:
        return {f"{name}.exp_avg": mean for name, [mean] in self._momenta.stored.items()}

    def _directions(self, is_refused: Tensor) -> Iterator[Tensor]:
        """Updates each matrix's running mean, and yields Nesterov's direction."""
        for bucket in self._momenta.visit():
            for name, [mean] in bucket.items():
                parameter = self.parameters[name]
                momentum = parameter.options.get("momentum", self.setup.config.muon.momentum)
                # In place of a refused gradient, the mean itself leaves the mean as it is.
                gradient = mean.where(is_refused, parameter.local_gradient.float())
                mean.lerp_(gradient, 1 - momentum)
                yield gradient.lerp_(mean, momentum)

    def _scale_of(self, parameter: TrainedParameter) -> float:
        like_adamw = 0.2 * max(parameter.tensor.shape[-2:]) ** 0.5
        # That grows as the root of the width, and under muP a step's spectral norm must not.
        for_width = parameter.width_ratio**0.5
        return like_adamw * self.setup.config.muon.lr_ratio * for_width * parameter.lr_ratio
