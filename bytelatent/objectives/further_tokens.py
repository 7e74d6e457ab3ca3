"""Adds the losses of multi-token prediction to any objective that reads text or replies."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from bytelatent.core.batch import Batch
from bytelatent.core.masks import MaskSpec
from bytelatent.core.protocols import Objective

if TYPE_CHECKING:
    from bytelatent.models.mtp.config import MtpConfig


class WithFurtherTokens(Objective):
    """Each depth has the mean cross-entropy of its own targets, none of which is in a later
    document than the place that predicts it."""

    def __init__(self, objective: Objective, mtp: "MtpConfig") -> None:
        self._objective, self._mtp = objective, mtp
        self._terms = [f"mtp/loss_{depth}" for depth in range(1, mtp.depth + 1)]
        self.auxiliary_weights = dict.fromkeys(self._terms, mtp.weight_of_each)
        self.auxiliary_weights |= getattr(objective, "auxiliary_weights", {})

    @property
    def weights(self) -> Mapping[str, float]:
        return self._objective.weights

    def prepare(self, batch: Batch) -> Batch:
        """Finds the places that have weight while on the host, so that a GPU need not be asked."""
        batch, extras = self._objective.prepare(batch), {}
        for depth, term in enumerate(self._terms, 1):
            targets, weights = self._targets_and_weights(batch, depth)
            places = weights.flatten().nonzero().squeeze(1)
            extras[f"{term}/places"] = places
            extras[f"{term}/targets"] = targets.flatten()[places]
            extras[f"{term}/weights"] = weights.flatten()[places]
        return replace(batch, extras=batch.extras | extras)

    def _targets_and_weights(self, batch: Batch, depth: int) -> tuple[Tensor, Tensor]:
        """Both [rows, length]."""
        views = batch.extras.get("later_targets")  # With data.n_views, they go past the row's end.
        has_view = views is not None and depth <= views.shape[1] and batch.segment_ids is None
        if views is not None and has_view and self._mtp.kind == "parallel":
            return views[:, depth - 1], batch.loss_weights
        is_within = MaskSpec(batch.positions, batch.segment_ids).reaches(depth)
        return batch.targets.roll(-depth, 1), batch.loss_weights.roll(-depth, 1) * is_within

    def counts(self, batch: Batch) -> dict[str, float]:
        own = {term: batch.extras[f"{term}/weights"].sum().item() for term in self._terms}
        return self._objective.counts(batch) | own

    def sums(self, batch: Batch, head: Any, hidden: Tensor) -> dict[str, Tensor]:
        sums = self._objective.sums(batch, head, hidden)
        for term, prediction in zip(self._terms, head.further, strict=True):
            places, targets, weights = (
                batch.extras[f"{term}/{name}"] for name in ("places", "targets", "weights")
            )
            scored = prediction.hidden.flatten(0, 1).index_select(0, places)
            sums[term] = head.with_weight(prediction.weight).cross_entropy(scored, targets, weights)
        return sums
