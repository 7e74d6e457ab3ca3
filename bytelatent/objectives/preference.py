"""Losses on pairs. A pair is a segment whose branch 1 was chosen, and branch 2 rejected."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from bytelatent.core.batch import Batch
from bytelatent.core.built_ins import register_objective
from bytelatent.core.protocols import Head, Objective
from bytelatent.objectives.base_config import PairLoss
from bytelatent.objectives.config import SimpoConfig
from bytelatent.objectives.online_config import OnlineDpoConfig


class _OnPairs(Objective):
    def prepare(self, batch: Batch) -> Batch:
        """Numbers the sides of the pairs that have weight: 0 and 1, then 2 and 3, and so on."""
        assert batch.segment_ids is not None and batch.branch_ids is not None
        rows, length = batch.tokens.shape
        segments = batch.select(batch.segment_ids + length * torch.arange(rows)[:, None])
        found, pairs = segments.unique(return_inverse=True)
        sides = 2 * pairs + batch.select(batch.branch_ids) - 1
        lengths = sides.bincount(minlength=2 * len(found)).view(-1, 2)
        return replace(batch, extras=batch.extras | {"sides": sides, "lengths": lengths})

    @staticmethod
    def _by_side(batch: Batch, values: Tensor) -> Tensor:
        """[n] -> [pairs, 2]: the sums over the chosen and over the rejected tokens."""
        sides, lengths = batch.extras["sides"], batch.extras["lengths"]
        return values.new_zeros(lengths.numel()).index_add(0, sides, values).view(-1, 2)

    @staticmethod
    def _figures(rewards: Tensor) -> dict[str, Tensor]:
        chosen, rejected = rewards.detach().unbind(1)
        return {
            "accuracy": (chosen > rejected).float().sum(),
            "margin": (chosen - rejected).sum(),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
        }

    def counts(self, batch: Batch) -> dict[str, float]:
        names = ("preference", "accuracy", "margin", "chosen_reward", "rejected_reward")
        return dict.fromkeys(names, len(batch.extras["lengths"]))


@register_objective("dpo")
@register_objective("simpo")
@dataclass(frozen=True)
class Preference(_OnPairs):
    """DPO (https://arxiv.org/abs/2305.18290) and SimPO (https://arxiv.org/abs/2405.14734).

    DPO finds each token's reference log-probability in `extras`.
    """

    config: PairLoss
    temperature: float = 1.0

    @property
    def weights(self) -> Mapping[str, float]:
        return {"preference": 1.0, "chosen_nll": self.config.sft_weight}

    def counts(self, batch: Batch) -> dict[str, float]:
        return super().counts(batch) | {"chosen_nll": batch.extras["lengths"][:, 0].sum().item()}

    def sums(self, batch: Batch, head: Head, hidden: Tensor) -> dict[str, Tensor]:
        config, lengths = self.config, batch.extras["lengths"]
        states, targets = batch.select(hidden), batch.select(batch.targets)
        log_probs = head.log_probs(states, targets, self.temperature)
        if isinstance(config, SimpoConfig):
            scores, target = self._by_side(batch, log_probs) / lengths, config.target_margin
        else:
            scores = self._by_side(batch, log_probs - batch.select(batch.extras["reference"]))
            target = 0.0
        figures = self._figures(config.beta * scores)
        if config.loss == "ipo" and not isinstance(config, SimpoConfig):
            scores = scores / lengths
        return {
            "preference": self._losses(scores[:, 0] - scores[:, 1] - target).sum(),
            "chosen_nll": -self._by_side(batch, log_probs)[:, 0].sum(),
            **figures,
        }

    def _losses(self, lead: Tensor) -> Tensor:
        beta, doubt = self.config.beta, self.config.label_smoothing
        if self.config.loss == "hinge":
            return (1 - beta * lead).relu()
        if self.config.loss == "ipo":
            return (lead - 1 / (2 * beta)).square()
        return -(1 - doubt) * F.logsigmoid(beta * lead) - doubt * F.logsigmoid(-beta * lead)


@register_objective("online_dpo")
def online_dpo(config: OnlineDpoConfig) -> Preference:
    """On pairs that the policy has sampled, and so at the temperature of sampling."""
    return Preference(config, config.rollout.temperature)


@register_objective("orm")
class OutcomeReward(_OnPairs):
    """Bradley and Terry's loss on the value at each side's last token, which alone has weight."""

    @property
    def weights(self) -> Mapping[str, float]:
        return {"preference": 1.0}

    def sums(self, batch: Batch, head: Head, hidden: Tensor) -> dict[str, Tensor]:
        rewards = self._by_side(batch, head.values(batch.select(hidden)))
        losses = -F.logsigmoid(rewards[:, 0] - rewards[:, 1])
        return {"preference": losses.sum(), **self._figures(rewards)}
