"""Knowledge distillation."""

from collections.abc import Mapping

from torch import Tensor

from bytelatent.core.batch import Batch
from bytelatent.core.built_ins import register_objective
from bytelatent.core.protocols import Head, Objective
from bytelatent.objectives.distillation_config import DistillConfig

# In `Batch.extras`: 1 at the targets that the student has sampled, which are no labels.
IS_SAMPLED = "is_sampled"


@register_objective("distill")
class Distillation(Objective):
    """The mean divergence between the teacher's and the student's next-token distributions.

    Forward KL is Hinton's distillation (https://arxiv.org/abs/1503.02531). Reverse KL and the
    generalized Jensen-Shannon divergence are as in GKD (https://arxiv.org/abs/2306.13649).
    The batch source has already run the teacher, and left its predictions in `soft_targets`.
    """

    def __init__(self, config: DistillConfig) -> None:
        self._config = config

    @property
    def weights(self) -> Mapping[str, float]:
        if label_weight := self._config.label_weight:
            return {"divergence": 1.0, "cross_entropy": label_weight}
        return {"divergence": 1.0}

    def counts(self, batch: Batch) -> dict[str, float]:
        counts = {"divergence": batch.loss_weights.sum().item()}
        if self._config.label_weight:
            counts["cross_entropy"] = _label_weights(batch).sum().item()
        return counts

    def sums(self, batch: Batch, head: Head, hidden: Tensor) -> dict[str, Tensor]:
        assert batch.soft_targets is not None
        config = self._config
        hidden = batch.select(hidden)  # [n, dim]
        divergence = head.divergence(
            hidden,
            batch.soft_targets,
            batch.select(batch.loss_weights),
            kind=config.divergence,
            temperature=config.temperature,
            beta=config.jsd_beta,
        )
        if not config.label_weight:
            return {"divergence": divergence}
        labels = batch.select(batch.targets)  # [n]
        cross_entropy = head.cross_entropy(hidden, labels, batch.select(_label_weights(batch)))
        return {"divergence": divergence, "cross_entropy": cross_entropy}


def _label_weights(batch: Batch) -> Tensor:
    """[rows, length]."""
    return batch.loss_weights * (1 - batch.extras.get(IS_SAMPLED, 0))
