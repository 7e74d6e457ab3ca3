"""How a mixture of experts takes part in building a run."""

from collections.abc import Iterable

from bytelatent.core.built_ins import FEATURES
from bytelatent.core.protocols import BatchSource
from bytelatent.data.loader import PackedText
from bytelatent.models.decoder import Decoder
from bytelatent.models.moe.balancing import Balancer
from bytelatent.optim.optimizer import Rule
from bytelatent.parallel.world import World
from bytelatent.run.feature import Feature
from bytelatent.run.preflight import Preflight


@FEATURES.register("experts")
class Balancing(Feature):
    watched_metrics = ("experts/max_load",)

    def rules(
        self, model: Decoder, source: BatchSource, run: Preflight, world: World
    ) -> Iterable[Rule]:
        rows = run.config.data.rows_per_update * run.config.objective.rows_per_record
        # The batch of pretraining may still be ramping up.
        count_rows = source.rows_taken if isinstance(source, PackedText) else lambda: rows
        balancer = Balancer(model, count_rows, world)
        model.observe_statistics = balancer.observe
        return [balancer]
