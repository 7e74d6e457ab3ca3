"""The hooks through which a method takes part in building a run.

Nothing that builds a run asks what kind it is. It calls each of the features that the config has.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import ClassVar

from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import FEATURES
from bytelatent.core.protocols import BatchSource, Executor, Objective
from bytelatent.data.sources import Source
from bytelatent.evaluation.config import EvalConfig
from bytelatent.evaluation.validation import Validation
from bytelatent.models.decoder import Decoder
from bytelatent.optim.optimizer import Rule
from bytelatent.parallel.world import World
from bytelatent.pretrained.base import Pretrained
from bytelatent.run.preflight import Preflight
from bytelatent.train.callbacks.metrics import Alarm
from bytelatent.train.loop import Callback, Loop

# The model and its executor -> the source of its batches.
SourceMaker = Callable[[Decoder, Executor], BatchSource]


class Feature:
    """Its hooks are called in this order, on every rank. By default each does nothing."""

    watched_metrics: ClassVar[tuple[str, ...]] = ()
    """Those that a step's line on the console shows, if its row has them."""
    alarms: ClassVar[Mapping[str, Alarm]] = {}
    """By the name of a metric."""

    def check_validation(self, run: Preflight) -> None:
        """Reads the held-out data, or a bad record would show only at the first evaluation."""

    def adapt(self, model: Decoder, run: Preflight) -> None:
        """Changes the whole model while it has no storage yet."""

    def before_building(self, run: Preflight, world: World) -> Preflight:
        """Work that needs a device, and whose results the run's model depends on."""
        return run

    def extend_objective(self, objective: Objective, run: Preflight) -> Objective:
        """What training minimises. Validation has the objective as it was."""
        return objective

    def check_start(self, start: Pretrained, run: Preflight) -> None:
        """Sees the weights that a new run starts from. Only the main rank calls it."""

    def open_source(self, run: Preflight, world: World) -> SourceMaker | None:
        """One of a run's features gives the batches. It checks what it can before the model
        takes memory."""
        return None

    def after_parallelizing(self, model: Decoder, run: Preflight, world: World) -> None:
        """The model now has storage, but no values."""

    def extend_source(
        self, source: BatchSource, model: Decoder, run: Preflight, world: World
    ) -> BatchSource:
        """May add to the batches, or put others in their place."""
        return source

    def rules(
        self, model: Decoder, source: BatchSource, run: Preflight, world: World
    ) -> Iterable[Rule]:
        """What learns or counts in each update, besides the optimizer."""
        return ()

    def complete_loop(self, loop: Loop, run: Preflight) -> None:
        """May set the loop's own hooks."""

    def callbacks(self, loop: Loop, run: Preflight) -> Iterable[Callback]:
        return ()

    def validations(self, run: Preflight) -> list[Validation]:
        """What is measured on held-out data."""
        return []

    def validations_of_stored(
        self, stored: Pretrained, run: RunConfig, source: Source, config: EvalConfig
    ) -> list[Validation]:
        """The same for apps.eval, which has only a checkpoint and the config in it."""
        return []


def features_of(config: RunConfig) -> list[Feature]:
    return [feature() for feature in FEATURES.among(config.features)]
