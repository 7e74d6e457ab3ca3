"""How post-training takes part in building a run."""

import math
from collections.abc import Iterable

from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import FEATURES
from bytelatent.data.sources import Source
from bytelatent.evaluation.config import EvalConfig
from bytelatent.evaluation.validation import Validation
from bytelatent.parallel.world import World
from bytelatent.posttrain.rollout_log import RolloutLog
from bytelatent.posttrain.rollouts import Rollouts
from bytelatent.posttrain.validation import ExampleValidation
from bytelatent.pretrained.base import Pretrained
from bytelatent.run.feature import Feature, SourceMaker
from bytelatent.run.posttrain.resolving import recipe_of
from bytelatent.run.posttrain.sources import prepare_source
from bytelatent.run.posttrain.stored_validation import stored_validations
from bytelatent.run.preflight import Preflight
from bytelatent.train.loop import Callback, Loop
from bytelatent.train.rehearsal import rehearse

_ALIGNED_LENGTH = 8  # Rows of a multiple of this take the same kernels as the real ones.


@FEATURES.register("posttrain")
class PostTraining(Feature):
    def validations(self, run: Preflight) -> list[Validation]:
        if run.config.objective.has_own_validation:
            return []
        recipe, inference = recipe_of(run.config, run.corpus.tokenizer), run.config.eval.generator
        return [
            ExampleValidation(source, recipe, run.manifest, inference, run.reward)
            for source in run.corpus.held_out
        ]

    def validations_of_stored(
        self, stored: Pretrained, run: RunConfig, source: Source, config: EvalConfig
    ) -> list[Validation]:
        return stored_validations(stored, run, source, config)

    def check_validation(self, run: Preflight) -> None:
        recipe = recipe_of(run.config, run.corpus.tokenizer)
        for source in run.corpus.held_out:
            recipe.plan({source.name: source}, held_out=True)

    def open_source(self, run: Preflight, world: World) -> SourceMaker:
        return prepare_source(run, world)

    def complete_loop(self, loop: Loop, run: Preflight) -> None:
        """Compiled blocks on a GPU meet rows of every kind of length before the first update."""
        config, world = run.config, loop.world
        is_compiled = config.distributed.compile and world.device.type == "cuda"
        if not (is_compiled and config.has_rows_of_any_length):
            return
        padding = math.lcm(_ALIGNED_LENGTH, world.layout.pieces)
        # A pipeline's schedule needs all of its microbatches.
        count = None if world.layout.pipeline > 1 else 1
        executor, objective = loop.executor, loop.objective
        loop.rehearse = lambda batches: rehearse(executor, objective, batches[:count], padding)

    def callbacks(self, loop: Loop, run: Preflight) -> Iterable[Callback]:
        if loop.world.is_main and isinstance(loop.source, Rollouts):
            yield RolloutLog(loop.source, run.config.logging.freq, run.folder.rollouts)
