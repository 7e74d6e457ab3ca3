"""How a Byte Latent Transformer takes part in building a run."""

import logging
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar

from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import FEATURES
from bytelatent.core.protocols import BatchSource
from bytelatent.models.blt.model import ByteLatent, Room
from bytelatent.models.blt.patch_counts import PatchCounts
from bytelatent.models.decoder import Decoder
from bytelatent.optim.optimizer import Rule
from bytelatent.parallel.device import one_thread
from bytelatent.parallel.world import World
from bytelatent.run.blt.entropy_run import entropy_run_of
from bytelatent.run.blt.patching import with_patcher
from bytelatent.run.feature import Feature
from bytelatent.run.preflight import Preflight
from bytelatent.run.status import has_reached_the_end
from bytelatent.run.trainer import StoppedBeforeStart, Trainer
from bytelatent.train.callbacks.metrics import Alarm

logger = logging.getLogger(__name__)


@FEATURES.register("blt")
class Patching(Feature):
    watched_metrics = ("patches/size",)
    alarms: ClassVar = {
        "patches/overflow": Alarm(
            0.01, "Over 1% of the bytes found no room for their patch. Raise patching.max_patches."
        )
    }

    def before_building(self, run: Preflight, world: World) -> Preflight:
        return with_patcher(_after_entropy_run(run, world), world)

    def after_parallelizing(self, model: Decoder, run: Preflight, world: World) -> None:
        assert isinstance(model, ByteLatent)
        config = run.config
        if config.patching.max_patches or not config.has_rows_of_any_length:
            patches = config.patching.room(config.data.seq_len, model.blt.patcher)
            model.room = Room(patches, config.distributed.compile or world.device.type == "cuda")

    def rules(
        self, model: Decoder, source: BatchSource, run: Preflight, world: World
    ) -> Iterable[Rule]:
        assert isinstance(model, ByteLatent)
        counts = PatchCounts(world)
        model.observe_patches = counts.observe
        return [counts]


class _LoneTrainer(Trainer):
    def _join(self, config: RunConfig) -> World:
        return World.alone()


def _after_entropy_run(run: Preflight, world: World) -> Preflight:
    """Collective. A run of its own, which resumes like any other."""
    if (config := entropy_run_of(run)) is None:
        return run
    start = time.monotonic()
    logger.info("There is no patching.entropy_model, so one is trained first.")
    with world.together():
        if not run.config.patching.entropy_on_one_rank:
            Trainer(config).fit()
        elif world.is_main:
            with one_thread():
                _LoneTrainer(config).fit()
        if world.is_main and not has_reached_the_end(config):
            raise StoppedBeforeStart(
                "Stopped in the entropy model's run. The same command goes on."
            )
    return replace(run, seconds_spent=time.monotonic() - start)
