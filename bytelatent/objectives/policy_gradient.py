"""GRPO's and PPO's clipped losses, on one completion in each row.

Each token's `advantages` are in `extras`, with what the rollout recorded of it: `old` and
`reference` log-probabilities, and for PPO `values` and `returns`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bytelatent.core.batch import Batch
from bytelatent.core.built_ins import register_objective
from bytelatent.core.protocols import Head, Objective
from bytelatent.objectives.online_config import PolicyGradientConfig, PpoConfig


@register_objective("grpo")
@register_objective("ppo")
@dataclass(frozen=True)
class PolicyGradient(Objective):
    config: PolicyGradientConfig

    @property
    def weights(self) -> Mapping[str, float]:
        config = self.config
        weights = {"policy": 1.0, "entropy": -config.entropy_coef}
        if isinstance(config, PpoConfig):  # whose divergence is part of its rewards
            return weights | {"value": config.value_coef}
        return weights | ({"kl": config.kl_coef} if config.needs_reference else {})

    def prepare(self, batch: Batch) -> Batch:
        if self.config.average == "token":
            return batch
        weights = batch.loss_weights
        return replace(batch, loss_weights=weights / weights.sum(1, keepdim=True).clamp(min=1))

    def counts(self, batch: Batch) -> dict[str, float]:
        names = [*self.weights, "ratio", "clipped", *["kl"] * self.config.needs_reference]
        return dict.fromkeys(names, batch.loss_weights.sum().item())

    def sums(self, batch: Batch, head: Head, hidden: Tensor) -> dict[str, Tensor]:
        config, states = self.config, batch.select(hidden)
        recorded = {name: batch.select(values) for name, values in batch.extras.items()}
        log_probs, entropies = head.log_probs_and_entropies(
            states, batch.select(batch.targets), config.rollout.temperature
        )
        # Without a record, these are the weights that sampled.
        ratio = (log_probs - recorded.get("old", log_probs.detach())).exp()
        plain, clipped = (
            each * recorded["advantages"]
            for each in (ratio, ratio.clamp(1 - config.clip, 1 + config.clip))
        )
        terms = {
            "policy": -torch.minimum(plain, clipped),
            "entropy": entropies if config.entropy_coef else entropies.detach(),
            "ratio": ratio.detach(),
            "clipped": (clipped < plain).float(),
        }
        if config.needs_reference:
            gap = recorded["reference"] - log_probs
            terms["kl"] = gap.exp() - gap - 1  # never negative, and unbiased
        if isinstance(config, PpoConfig):
            values, old, bound = head.values(states), recorded["values"], config.value_clip
            held = old + (values - old).clamp(-bound, bound)
            errors = ((each - recorded["returns"]).square() for each in (values, held))
            terms["value"] = torch.maximum(*errors) / 2
        weights = batch.select(batch.loss_weights)
        return {name: (values * weights).sum() for name, values in terms.items()}
