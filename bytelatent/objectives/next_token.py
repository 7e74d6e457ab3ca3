"""Language modelling."""

from collections.abc import Mapping

from torch import Tensor

from bytelatent.core.batch import Batch
from bytelatent.core.protocols import Head, Objective


class NextToken(Objective):
    """The cross-entropy of each target, averaged over the global batch by the loss weights."""

    @property
    def weights(self) -> Mapping[str, float]:
        return {"loss": 1.0}

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"loss": batch.loss_weights.sum().item()}

    def sums(self, batch: Batch, head: Head, hidden: Tensor) -> dict[str, Tensor]:
        scored = map(batch.select, (hidden, batch.targets, batch.loss_weights))
        return {"loss": head.cross_entropy(*scored)}
