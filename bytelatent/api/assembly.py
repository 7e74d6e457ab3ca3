"""Builds the loop and its callbacks from a config."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from rich.console import Console

from bytelatent.api.attention_choice import choose_attention
from bytelatent.api.clusters import evaluation_cluster
from bytelatent.api.models import (
    adapted,
    build_executor,
    describe_headroom,
    fill_start,
    find_start,
    materialize,
)
from bytelatent.api.own_callbacks import build_own_callbacks
from bytelatent.api.post_training import prepare_source
from bytelatent.api.preflight import Preflight, check_own_tasks
from bytelatent.api.publishing import evaluate_and_publish
from bytelatent.api.tracking import Tracking
from bytelatent.checkpoint.saver import Saver
from bytelatent.checkpoint.store import CheckpointStore
from bytelatent.checkpoint.tensors import CheckpointTensors
from bytelatent.core.batch import Batch
from bytelatent.core.built_ins import OPTIMIZERS
from bytelatent.core.files import cache_dir
from bytelatent.core.gpus import is_emulated
from bytelatent.core.plugins import with_plugins
from bytelatent.core.precision import DTYPES
from bytelatent.core.protocols import BatchSource, Executor, Objective
from bytelatent.core.seeds import derive_seed
from bytelatent.data.lanes import Mixture
from bytelatent.data.loader import PackedText
from bytelatent.data.repetition import warn_of_repeated_text
from bytelatent.evaluation.job import Evaluation
from bytelatent.evaluation.validation import TextValidation, Validation
from bytelatent.models.blt.model import ByteLatent
from bytelatent.models.decoder import Decoder
from bytelatent.models.kernels import check_trainable, check_xformers
from bytelatent.models.lora import Adapter
from bytelatent.models.self_check import check_own_parts
from bytelatent.optim.groups import freeze_groups
from bytelatent.optim.local_rule import LocalRule
from bytelatent.optim.optimizer import Optimizer, Rule
from bytelatent.optim.self_check import check_optimizer
from bytelatent.parallel.device import peak_flops
from bytelatent.parallel.float8 import check_float8
from bytelatent.parallel.world import World
from bytelatent.pretrained.locate import locate
from bytelatent.train.balancing import Balancer
from bytelatent.train.callbacks.checkpoints import Checkpoints
from bytelatent.train.callbacks.compile_cache import CompileCache
from bytelatent.train.callbacks.evaluations import AsyncEvaluations, InlineEvaluations
from bytelatent.train.callbacks.metrics import CompleteRow, MetricsLog
from bytelatent.train.callbacks.probes import Probes
from bytelatent.train.callbacks.profiling import MemoryRecord, Trace
from bytelatent.train.callbacks.spikes import Spikes
from bytelatent.train.callbacks.stopping import PlannedStop
from bytelatent.train.loop import Callback, Loop
from bytelatent.train.patch_counts import PatchCounts
from bytelatent.train.pipeline import borrowed_parameters
from bytelatent.train.rehearsal import rehearse
from bytelatent.train.watchdog import Watchdog
from bytelatent.tuning.parts import build_objective
from bytelatent.tuning.rewards import RewardFunction
from bytelatent.tuning.rollouts import RolloutLog, Rollouts
from bytelatent.tuning.terminators import warn_of_frozen_terminators
from bytelatent.tuning.validation import ExampleValidation

logger = logging.getLogger(__name__)

_ALIGNED_LENGTH = 8  # Rows of a multiple of this take the same kernels as the real ones.


def check_parts(run: Preflight, reward: RewardFunction | None, world: World) -> None:
    """Collective. What can refuse the run, now that there is a device but no work done yet."""
    config = run.config
    check_trainable(config.model.attn_impl, world.device)
    if config.model.attn_impl == "xformers":
        with world.together():
            check_xformers(run.manifest.model, DTYPES[config.distributed.model_dtype], world.device)
    if config.distributed.float8:
        check_float8(world.device)
    with world.together():
        for validation in _held_out(run, reward):
            _check(validation, run)
        if config.lora.rank or config.optim.groups:
            freeze_groups(adapted(run.manifest.model, config.lora), config.optim.groups)
        if world.is_main:
            check_own_tasks(config)
            _run_self_checks(run, world)


def _run_self_checks(run: Preflight, world: World) -> None:
    device = torch.device("cpu") if is_emulated() else world.device  # They need real values.
    check_own_parts(run.manifest.model, device)
    layout = run.layout
    is_split = layout.shards * layout.tensor * layout.expert > 1
    for name in run.config.optim.optimizer_names:
        if not OPTIMIZERS.is_built_in(name):
            check_optimizer(name, run.config.optim, device, is_split)


def build_loop(
    run: Preflight, objective: Objective | None, reward: RewardFunction | None, world: World
) -> Loop:
    """Everything that can refuse the run comes before anything that takes memory."""
    config, lora = run.config, run.config.lora
    with world.together():
        text = None if run.plan else _open_text(run, world)
        start, model = find_start(run), adapted(run.manifest.model, lora)
        freeze_groups(model, config.optim.groups)
        objective = objective or build_objective(run.recipe, run.manifest.model)
        own_callbacks = build_own_callbacks(config)
        if start and run.plan and run.fills_weights and world.is_main and not run.resumes:
            warn_of_frozen_terminators(start, lora, run.plan, run.corpus.tokenizer)
    make_source = (lambda *_: text) if text else prepare_source(run, world, reward)

    flops_per_token = model.flops_per_token(config.data.seq_len)
    model.attn_impls = choose_attention(config, run.manifest.model, world)
    if world.device.type == "cuda":
        logger.info("With the memory of these GPUs, the run has %s.", describe_headroom(run, world))
    materialize(model, run, world)
    executor = build_executor(model, objective, run, world)
    dtype = DTYPES[config.distributed.model_dtype]
    peak = world.sum_numbers({"peak": peak_flops(world.device, dtype)})["peak"]
    minutes = config.distributed.timeout_minutes if world.size > 1 else None
    loop = Loop(
        model,
        source := make_source(model, executor),
        objective,
        executor,
        _build_optimizer(model, source, run, world),
        world,
        Watchdog(minutes, run.folder, world.rank),
        config.steps,
        flops_per_token,
        peak,
        is_saved=lambda name: lora.save_base or lora.is_trained(name),
        own_callbacks=own_callbacks,
        rehearse=_rehearsal(executor, objective, run, world),
        step=run.manifest.step,
        tokens=run.manifest.tokens,
    )
    with world.together():
        if start and run.fills_weights:
            fill_start(model, run, start)
        if run.resumes:
            loop.restore(CheckpointTensors(run.resumes))
    return loop


def _rehearsal(
    executor: Executor, objective: Objective, run: Preflight, world: World
) -> Callable[[Sequence[Batch]], None] | None:
    """Only where compiled blocks on a GPU meet rows of varying length."""
    config = run.config
    lengths_vary = config.objective.reads != "text" and not config.data.packing
    if not (lengths_vary and config.distributed.compile and world.device.type == "cuda"):
        return None
    padding = math.lcm(_ALIGNED_LENGTH, world.layout.pieces)
    # A pipeline's schedule needs all of its microbatches.
    count = None if world.layout.pipeline > 1 else 1
    return lambda batches: rehearse(executor, objective, batches[:count], padding)


def _build_optimizer(
    model: Decoder, source: BatchSource, run: Preflight, world: World
) -> Optimizer:
    config, lora, rules = run.config, run.config.lora, list[Rule]()
    if local := [each for each in model.modules() if isinstance(each, Adapter) and each.is_local]:
        rules.append(LocalRule(list(local), lora.local_lr, lora.local_lr_ratio))
    if model.config.moe:
        rows = config.data.rows_per_update * config.objective.rows_per_record
        count = source.rows_taken if isinstance(source, PackedText) else lambda: rows
        rules.append(balancer := Balancer(model, count, world))
        model.observe_load = balancer.observe
    if isinstance(model, ByteLatent):
        rules.append(counts := PatchCounts(world))
        model.observe_patches = counts.observe
    return Optimizer(
        config.optim,
        model,
        config.steps,
        width_ratio=model.config.width_ratio,
        offload=config.distributed.offload_optimizer,
        borrowed=borrowed_parameters(run.pipeline, world.pipeline_rank),
        rules=rules,
        seed=config.seed,
    )


def build_callbacks(
    run: Preflight,
    loop: Loop,
    reward: RewardFunction | None,
    console: Console,
    given: Sequence[Callback],
) -> Iterator[Callback]:
    """In the order in which they run. `given` are those that were passed to the `Trainer`.

    The config's own come first, so that a step's row and checkpoint have what they add to them.
    """
    yield from loop.own_callbacks.values()
    log = (
        MetricsLog(run.config.logging, run.folder.metrics, console) if loop.world.is_main else None
    )
    yield from _built_in_callbacks(run, loop, reward, log)
    yield from given
    if log:
        yield CompleteRow(log)
        yield Tracking(run.config.logging, run.folder)


def _built_in_callbacks(
    run: Preflight, loop: Loop, reward: RewardFunction | None, log: MetricsLog | None
) -> Iterator[Callback]:
    """A step's row is on the disk before its checkpoint."""
    config, folder, world = run.config, run.folder, loop.world
    yield PlannedStop(config.stop, run.seconds_spent)
    if config.distributed.compile:
        yield _compile_cache(run, world)
    if log:
        yield log
        if isinstance(loop.source, Rollouts):
            yield RolloutLog(loop.source, config.logging.freq, folder.rollouts)
    if config.probe_freq:
        yield Probes(config.probe_freq, folder.probes)
    if (profiling := config.profiling).run and world.rank in (profiling.ranks or [world.rank]):
        yield MemoryRecord(profiling.mem_warmup, profiling.mem_steps, folder.profiling)
        yield Trace(profiling.profile_warmup, profiling.profile_steps, folder.profiling)

    store = CheckpointStore(folder.checkpoints)
    carried = _carried(run, store) if world.is_main else None
    saver = Saver(store, config.checkpoint, run.corpus.tokenizer, world.background_group, carried)
    evaluation = Evaluation(config.eval, folder, _held_out(run, reward))
    yield Spikes(config.optim.spikes, config.logging.freq, saver, folder)
    yield Checkpoints(saver, run.manifest, evaluation.has_work)
    if not evaluation.has_work:
        return
    if config.async_eval_gpus is None:
        yield InlineEvaluations(partial(evaluation.settle, world=world), saver, folder)
    else:
        cluster = evaluation_cluster(config, config.async_eval_gpus) if world.is_main else None
        job = partial(evaluate_and_publish, evaluation.settle_as_job, folder)
        yield AsyncEvaluations(
            partial(with_plugins, run.plugin_copies, job), saver, folder, cluster
        )


def _compile_cache(run: Preflight, world: World) -> CompileCache:
    """Runs that compile alike share it. It is code, so it stays out of the run folder."""
    config, (stage, data_rank, within) = run.config, world.layout.place_of(world.rank)
    facts = [torch.__version__, config.model, config.distributed, config.lora, world.layout]
    facts += [stage, within, config.data.seq_len, config.data.batch_size, config.data.doc_masking]
    return CompileCache(cache_dir("compiled") / f"{derive_seed(0, repr(facts)):x}", data_rank == 0)


def _carried(run: Preflight, store: CheckpointStore) -> bytes | None:
    """Each checkpoint has a copy, since what the run started from may be gone by its export."""
    if newest := store.newest():
        return newest.carried()
    return locate(run.config.init_from).carried() if run.config.init_from else None


def _open_text(run: Preflight, world: World) -> PackedText:
    config, lanes = run.config, run.config.data.rows_per_update
    model = run.manifest.model
    documents = run.corpus.training(model.vocab_size, world.rank, world.size, bool(model.blt))
    for name in (name for name in documents if len(documents[name]) < lanes):
        logger.warning(
            "The source %s has %d document(s) for %d rows, so rows of a batch repeat each other. "
            "data.text_unit=paragraph splits a text file.",
            *(name, len(documents[name]), lanes),
        )
    mixture = Mixture(config.data, documents, run.corpus.tokenizer, config.seed)
    if world.is_main:
        warn_of_repeated_text(mixture, config.steps)
    saved = run.resumes.data_state() if run.resumes else None
    is_patched = bool(model.blt and run.corpus.patcher)
    return PackedText(mixture, world.data_rank, world.layout.data, saved, is_patched)


def _held_out(run: Preflight, reward: RewardFunction | None) -> list[Validation]:
    config, sources = run.config.eval, run.corpus.held_out
    if not (config.enabled and config.validation):
        return []
    if without := [name for name, each in run.corpus.sources.items() if not each.has_validation]:
        logger.warning(
            "No validation loss for %s: add a *.val.* file, or set data.split.", ", ".join(without)
        )
    if run.plan is None:
        return [TextValidation(source) for source in sources]
    return [
        ExampleValidation(source, run.recipe, run.manifest, config.generator, reward)
        for source in sources
    ]


def _check(validation: Validation, run: Preflight) -> None:
    """Or a bad record would show only at the first evaluation."""
    if run.plan is None:
        validation.source.open_validation(run.manifest.model.vocab_size or 0)
    else:
        run.recipe.plan({validation.source.name: validation.source}, held_out=True)
