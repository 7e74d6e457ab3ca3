"""Judging each step of a solution."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor

from bytelatent.core.batch import Batch
from bytelatent.core.built_ins import register_objective
from bytelatent.core.protocols import Head, Objective
from bytelatent.objectives.config import PrmConfig

if TYPE_CHECKING:
    from bytelatent.data.tokenizers import Tokenizer


@dataclass(frozen=True)
class ProcessReward(Objective):
    """At each placeholder, a choice between two tokens. Its target is 0 if the step is right."""

    reward_ids: list[int]

    @property
    def weights(self) -> Mapping[str, float]:
        return {"loss": 1.0}

    def counts(self, batch: Batch) -> dict[str, float]:
        return dict.fromkeys(("loss", "accuracy"), batch.loss_weights.sum().item())

    def sums(self, batch: Batch, head: Head, hidden: Tensor) -> dict[str, Tensor]:
        logits = head.logits_of(batch.select(hidden), self.reward_ids)
        targets = batch.select(batch.targets)
        return {
            "loss": F.cross_entropy(logits, targets, reduction="sum"),
            "accuracy": (logits.argmax(1) == targets).float().sum(),
        }


@register_objective("prm")
def process_reward(config: PrmConfig, tokenizer: "Tokenizer") -> ProcessReward:
    """Encoding the examples has shown that each of the two is one token."""
    return ProcessReward([tokenizer.encode(spelling)[0] for spelling in config.reward_tokens])
