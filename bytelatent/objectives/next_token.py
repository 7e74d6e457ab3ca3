"""Language modelling."""

from collections.abc import Mapping

from torch import Tensor

from bytelatent.core.batch import Batch
from bytelatent.core.built_ins import register_objective
from bytelatent.core.protocols import Head, Objective
from bytelatent.objectives.config import CrossEntropyConfig


@register_objective("next_token")
@register_objective("sft")
class NextToken(Objective):
    """The cross-entropy of each target, averaged over the global batch by the loss weights.

    A z-loss (https://arxiv.org/abs/2204.02311) adds the square of the softmax's log-normaliser,
    which keeps the logits from drifting together.
    """

    _z_loss = 0.0

    def __init__(self, config: CrossEntropyConfig | None = None) -> None:
        if config:
            self._z_loss = config.z_loss

    @property
    def weights(self) -> Mapping[str, float]:
        return {"cross_entropy": 1.0, "z_loss": self._z_loss} if self._z_loss else {"loss": 1.0}

    def counts(self, batch: Batch) -> dict[str, float]:
        return dict.fromkeys(self.weights, batch.loss_weights.sum().item())

    def sums(self, batch: Batch, head: Head, hidden: Tensor) -> dict[str, Tensor]:
        hidden = batch.select(hidden)  # [n, dim]
        targets = batch.select(batch.targets)  # [n]
        weights = batch.select(batch.loss_weights)  # [n]
        if not self._z_loss:
            return {"loss": head.cross_entropy(hidden, targets, weights)}
        log_probs, log_normalizers = head.log_probs_and_normalizers(hidden, targets)
        return {
            "cross_entropy": -(weights * log_probs).sum(),
            "z_loss": (weights * log_normalizers.square()).sum(),
        }
