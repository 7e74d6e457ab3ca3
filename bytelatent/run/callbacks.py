"""A run's callbacks, in the order in which they run."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from rich.console import Console

from bytelatent.checkpoint.positions import PositionStore
from bytelatent.checkpoint.saver import Saver
from bytelatent.checkpoint.store import CheckpointStore
from bytelatent.core.seeds import derive_seed
from bytelatent.evaluation.job import Evaluation
from bytelatent.evaluation.validation import Validation
from bytelatent.parallel.world import World
from bytelatent.pretrained.locate import locate
from bytelatent.run.clusters import evaluation_cluster
from bytelatent.run.feature import features_of
from bytelatent.run.preflight import Preflight
from bytelatent.run.publishing import evaluate_and_publish
from bytelatent.run.tracking import Tracking
from bytelatent.system.files import cache_dir
from bytelatent.system.plugins import with_plugins
from bytelatent.train.callbacks.checkpoints import Checkpoints
from bytelatent.train.callbacks.compile_cache import CompileCache
from bytelatent.train.callbacks.evaluations import AsyncEvaluations, InlineEvaluations
from bytelatent.train.callbacks.metrics import CompleteRow, MetricsLog
from bytelatent.train.callbacks.positions import Positions
from bytelatent.train.callbacks.probes import Probes
from bytelatent.train.callbacks.profiling import MemoryRecord, Trace
from bytelatent.train.callbacks.spikes import Spikes
from bytelatent.train.callbacks.step_mark import StepMark
from bytelatent.train.callbacks.stopping import PlannedStop
from bytelatent.train.loop import Callback, Loop

logger = logging.getLogger(__name__)

# Any objective may have terms of these names, and a step's line then shows them.
_WATCHED = ("reward", "accuracy", "margin", "kl")


def build_callbacks(
    run: Preflight, loop: Loop, console: Console, given: Sequence[Callback]
) -> Iterator[Callback]:
    """`given` are those that were passed to the `Trainer`.

    The config's own come first, so that a step's row and checkpoint have what they add to them.
    The row is on the disk before the checkpoint.
    """
    config, folder, world = run.config, run.folder, loop.world
    yield from loop.own_callbacks.values()
    if config.launcher.max_restarts and world.is_main:
        yield StepMark(folder.step_under_way)
    yield PlannedStop(config.stop, run.seconds_spent)
    if config.distributed.compile:
        yield _compile_cache(run, world)
    log = _metrics_log(run, console) if world.is_main else None
    if log:
        yield log
    for feature in features_of(config):
        yield from feature.callbacks(loop, run)
    yield from _observers(run, world)
    yield from _saving_and_evaluating(run, world)
    yield from given
    if log:
        yield CompleteRow(log)
        yield Tracking(config.logging, folder)


def _metrics_log(run: Preflight, console: Console) -> MetricsLog:
    features = features_of(run.config)
    watched = [*_WATCHED, *(name for feature in features for name in feature.watched_metrics)]
    alarms = {name: alarm for feature in features for name, alarm in feature.alarms.items()}
    return MetricsLog(run.config.logging, run.folder.metrics, console, watched, alarms)


def _observers(run: Preflight, world: World) -> Iterator[Callback]:
    config, folder, profiling = run.config, run.folder, run.config.profiling
    if config.probe_freq:
        yield Probes(config.probe_freq, folder.probes)
    if profiling.run and world.rank in (profiling.ranks or [world.rank]):
        yield MemoryRecord(profiling.mem_warmup, profiling.mem_steps, folder.profiling)
        yield Trace(profiling.profile_warmup, profiling.profile_steps, folder.profiling)


def _saving_and_evaluating(run: Preflight, world: World) -> Iterator[Callback]:
    config, folder = run.config, run.folder
    store = CheckpointStore(folder.checkpoints)
    carried = _carried(run, store) if world.is_main else None
    saver = Saver(store, config.checkpoint, run.corpus.tokenizer, world.background_group, carried)
    evaluation = Evaluation(config.eval, folder, _validations(run))
    yield Spikes(config.optim.spikes, config.logging.freq, saver, folder)
    if not config.objective.trains_on_own_samples:  # which cannot be read again
        yield Positions(
            PositionStore(folder.positions), config.logging.position_freq, _reading(run)
        )
    yield Checkpoints(saver, run.manifest, evaluation.has_work)
    if not evaluation.has_work:
        return
    if config.async_eval_gpus is None:
        yield InlineEvaluations(partial(evaluation.settle, world=world), saver, folder)
        return
    cluster = evaluation_cluster(config, config.async_eval_gpus) if world.is_main else None
    job = partial(evaluate_and_publish, evaluation.settle_as_job, folder)
    yield AsyncEvaluations(partial(with_plugins, run.plugin_copies, job), saver, folder, cluster)


def _reading(run: Preflight) -> dict[str, Any]:
    """The part of the config that decides the batches."""
    return run.config.model_dump(include={"seed", "data", "objective"}) | {
        "model": run.manifest.model.model_dump(exclude_defaults=True)
    }


def _validations(run: Preflight) -> list[Validation]:
    if not run.config.eval.validates:
        return []
    if without := [name for name, each in run.corpus.sources.items() if not each.has_validation]:
        logger.warning(
            "No validation loss for %s: add a *.val.* file, or set data.split.", ", ".join(without)
        )
    return [each for feature in features_of(run.config) for each in feature.validations(run)]


def _compile_cache(run: Preflight, world: World) -> CompileCache:
    """Runs that compile alike share it. It is code, so it stays out of the run folder."""
    config = run.config
    stage, data_rank, within = world.layout.place_of(world.rank)
    facts = [torch.__version__, config.model, config.distributed, config.lora, world.layout]
    facts += [stage, within, config.data.seq_len, config.data.batch_size, config.data.doc_masking]
    return CompileCache(cache_dir("compiled") / f"{derive_seed(0, repr(facts)):x}", data_rank == 0)


def _carried(run: Preflight, store: CheckpointStore) -> bytes | None:
    """Each checkpoint has a copy, since what the run started from may be gone by its export."""
    if newest := store.newest():
        return newest.carried()
    return locate(run.config.init_from).carried() if run.config.init_from else None
