"""How multi-token prediction takes part in building a run."""

import logging

from bytelatent.core.built_ins import FEATURES
from bytelatent.core.protocols import Objective
from bytelatent.objectives.further_tokens import WithFurtherTokens
from bytelatent.pretrained.base import Pretrained
from bytelatent.run.feature import Feature
from bytelatent.run.preflight import Preflight

logger = logging.getLogger(__name__)


@FEATURES.register("mtp")
class MultiTokenPrediction(Feature):
    watched_metrics = ("mtp/loss_1",)

    def extend_objective(self, objective: Objective, run: Preflight) -> Objective:
        return WithFurtherTokens(objective, run.manifest.model.mtp)

    def check_start(self, start: Pretrained, run: Preflight) -> None:
        wanted, stored = run.manifest.model.mtp, start.model.mtp
        found = stored.depth if stored.kind == wanted.kind else 0
        if found < wanted.depth:
            logger.info(
                "%s has %d of the %d %s predictions of further tokens. The rest start afresh.",
                *(start.origin, found, wanted.depth, wanted.kind),
            )
