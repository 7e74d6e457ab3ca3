"""Muon (https://kellerjordan.github.io/posts/muon/): momentum, made orthogonal.

Its updates are scaled to the size of AdamW's, as in https://arxiv.org/abs/2502.16982.
"""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from bytelatent.core.built_ins import register_optimizer
from bytelatent.core.shards import local_shard
from bytelatent.optim.groups import TrainedParameter
from bytelatent.optim.neuron_scales import NeuronScales
from bytelatent.optim.orthogonalizing import all_orthogonalized
from bytelatent.optim.schedule import decay_progress
from bytelatent.optim.updater import Step, Updater, UpdaterSetup, clip
from bytelatent.optim.whole_matrices import WholeMatrices


@register_optimizer("muon")
class Muon(Updater):
    """The momentum stays sharded. Only the direction of an update is brought together."""

    only_hidden_matrices = True

    def __init__(self, parameters: Mapping[str, TrainedParameter], setup: UpdaterSetup) -> None:
        super().__init__(parameters, setup)
        self._config = setup.config.muon
        self._matrices = WholeMatrices(
            parameters, setup.is_distributed, setup.device, are_batched=True
        )
        # The momenta are visited in the order in which their matrices travel. Those of which this
        # rank holds nothing come last.
        travelling = [
            matrix.name for each in self._matrices.rounds for matrix in self._matrices.held(each)
        ]
        in_order = {name: parameters[name] for name in [*travelling, *parameters]}
        self._momenta = setup.new_moments(in_order, count=1)
        self._neurons = None
        if self._config.neuron_beta is not None:
            matrices = [matrix for each in self._matrices.rounds for matrix in each]
            self._neurons = NeuronScales(matrices, self._config.neuron_beta, setup)

    def update(self, step: Step) -> None:
        clip(self.parameters.values(), step)
        is_refused, lr = step.is_refused.bool(), step.lr * (1 - step.is_refused)
        # What the weight decay leaves of a weight, by the product of its group's ratio and decay.
        decays = {each.lr_ratio * each.weight_decay for each in self.parameters.values()}
        share = self._decay_share(step.number) * step.decay_ratio
        kept = {decay: 1 - lr * (decay * share) for decay in decays}

        dtype = torch.bfloat16 if self.setup.device.type == "cuda" else torch.float32
        directions = self._directions(step.number, is_refused)
        for matrices in self._matrices.rounds:
            parts = {
                each.name: next(directions).to(dtype) for each in self._matrices.held(matrices)
            }
            wholes = self._matrices.gather(matrices, parts, dtype)
            updates = all_orthogonalized(wholes, self._config)
            if self._neurons is not None:
                updates = list(map(self._neurons.evened, self._matrices.owned(matrices), updates))
            for name, update in self._matrices.scatter(matrices, updates, dtype).items():
                parameter = self.parameters[name]
                weight = local_shard(parameter.tensor)
                self._decay(weight, update, kept[parameter.lr_ratio * parameter.weight_decay])
                weight.addcmul_(update, lr, value=-self._scale_of(parameter))
        for _ in directions:  # Going on to the end stores the last bucket of momenta.
            pass
        if self._neurons is not None:
            self._neurons.end_update(is_refused)

    def tensors(self) -> dict[str, Tensor]:
        momenta = {f"{name}.exp_avg": mean for name, [mean] in self._momenta.stored.items()}
        return momenta if self._neurons is None else momenta | self._neurons.tensors()

    def _decay(self, weight: Tensor, update: Tensor, kept: Tensor) -> None:
        if self._config.cautious_decay:  # https://arxiv.org/abs/2510.12402
            kept = torch.where(update * weight >= 0, kept, 1)
        weight.mul_(kept)

    def _decay_share(self, done: int) -> float:
        if self._config.decay_schedule == "constant":
            return 1.0
        return (1 + math.cos(math.pi * min(1, done / self.setup.steps))) / 2

    def _momentum(self, peak: float, done: int) -> float:
        config, momentum = self._config, peak
        if config.momentum_start is not None and done < config.momentum_warmup:
            risen = done / config.momentum_warmup
            momentum = config.momentum_start + (peak - config.momentum_start) * risen
        if config.momentum_end is not None:
            decayed = decay_progress(self.setup.config, done, self.setup.steps)
            momentum += (config.momentum_end - momentum) * decayed
        return momentum

    def _directions(self, done: int, is_refused: Tensor) -> Iterator[Tensor]:
        """Updates each matrix's running mean, and yields Nesterov's direction."""
        for bucket in self._momenta.visit():
            for name, [mean] in bucket.items():
                parameter = self.parameters[name]
                peak = parameter.options.get("momentum", self._config.momentum)
                momentum = self._momentum(peak, done)
                # In place of a refused gradient, the mean itself leaves the mean as it is.
                gradient = mean.where(is_refused, parameter.local_gradient.float())
                mean.lerp_(gradient, 1 - momentum)
                yield gradient.lerp_(mean, momentum)

    def _scale_of(self, parameter: TrainedParameter) -> float:
        like_adamw = 0.2 * max(parameter.tensor.shape[-2:]) ** 0.5
        # That grows as the root of the width, and under muP a step's spectral norm must not.
        for_width = parameter.width_ratio**0.5
        return like_adamw * self._config.lr_ratio * for_width * parameter.lr_ratio
