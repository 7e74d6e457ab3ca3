"""Builds the loop and its callbacks from a config."""

import logging
from collections.abc import Iterator
from functools import partial

import torch
from rich.console import Console

from bytelatent.api.preflight import Preflight, check_own_tasks
from bytelatent.checkpoint.saver import Saver
from bytelatent.checkpoint.store import CheckpointStore
from bytelatent.checkpoint.tensors import named_tensors, read_tensors
from bytelatent.core.precision import DTYPES
from bytelatent.core.protocols import Executor, Objective
from bytelatent.core.shards import fill
from bytelatent.data.lanes import Mixture
from bytelatent.data.loader import PackedText
from bytelatent.data.sources import Documents, Source
from bytelatent.evaluation.job import Evaluation
from bytelatent.launchers.eval_clusters import LocalCluster, SlurmCluster, eval_request
from bytelatent.models.decoder import Decoder
from bytelatent.models.initial_values import initial_values
from bytelatent.models.kernels import check_trainable
from bytelatent.optim.optimizer import Optimizer
from bytelatent.parallel.device import peak_flops
from bytelatent.parallel.passes import parallelize
from bytelatent.parallel.world import World
from bytelatent.pretrained.locate import locate
from bytelatent.train.callbacks.checkpoints import Checkpoints
from bytelatent.train.callbacks.evaluations import AsyncEvaluations, Cluster, InlineEvaluations
from bytelatent.train.callbacks.metrics import MetricsLog
from bytelatent.train.callbacks.probes import Probes
from bytelatent.train.callbacks.profiling import MemoryRecord, Trace
from bytelatent.train.callbacks.spikes import Spikes
from bytelatent.train.callbacks.stopping import PlannedStop
from bytelatent.train.executor import ForwardPass, PlainExecutor
from bytelatent.train.loop import Callback, Loop
from bytelatent.train.pipeline import PipelineExecutor, borrowed_parameters
from bytelatent.train.watchdog import Watchdog

logger = logging.getLogger(__name__)


def build_loop(run: Preflight, objective: Objective, world: World) -> Loop:
    """Everything that can refuse the run comes before anything that takes memory."""
    config = run.config
    check_trainable(config.model.attn_impl, world.device)
    with world.together():
        documents = _open_documents(run, world)
        mixture = Mixture(config.data, documents, run.corpus.tokenizer, config.seed)
        saved = run.resumes.data_state() if run.resumes else None
        source = PackedText(mixture, world.data_rank, world.layout.data, saved)
        origin = None if run.resumes else config.init_from
        read_pretrained = locate(origin).open_weights() if origin else None
        if world.is_main:
            check_own_tasks(config)

    with torch.device("meta"):
        model = Decoder(run.manifest.model)
    flops_per_token = model.flops_per_token(config.data.seq_len)
    stages = run.pipeline.stages_of(world.pipeline_rank)
    parallelize(model, config.distributed, world, stages.values())
    optimizer = Optimizer(
        *(config.optim, model, config.steps),
        offload=config.distributed.offload_optimizer,
        borrowed=borrowed_parameters(run.pipeline, world.pipeline_rank),
    )
    with world.together():
        if run.resumes:
            read_tensors(named_tensors(model, optimizer.tensors()), run.resumes)
        elif read_pretrained:
            read_pretrained(model.state_dict())
        else:
            fill(model.state_dict(), initial_values(model, config.seed))

    dtype = DTYPES[config.distributed.model_dtype]
    peak = world.sum_numbers({"peak": peak_flops(world.device, dtype)})["peak"]
    forward = ForwardPass(model, objective, dtype, config.seed, world)
    executor: Executor = PlainExecutor(forward)
    if run.pipeline.ranks > 1:
        executor = PipelineExecutor(forward, run.pipeline, config.distributed)
    return Loop(
        model,
        source,
        objective,
        executor,
        optimizer,
        world,
        Watchdog(
            config.distributed.timeout_minutes if world.size > 1 else None, run.folder, world.rank
        ),
        config.steps,
        peak_tokens_per_second=peak / flops_per_token,
        step=run.manifest.step,
        tokens=run.manifest.tokens,
    )


def build_callbacks(run: Preflight, loop: Loop, console: Console) -> Iterator[Callback]:
    """In the order in which they run: a step's row is on the disk before its checkpoint."""
    config, folder, world = run.config, run.folder, loop.world
    yield PlannedStop(config.stop)
    if world.is_main:
        yield MetricsLog(config.logging, folder.metrics, console)
    if config.probe_freq:
        layers = loop.model.get_submodule("layers").named_children()
        yield Probes(
            config.probe_freq, {f"layers.{i}": layer for i, layer in layers}, folder.probes
        )
    if (profiling := config.profiling).run:
        yield MemoryRecord(profiling.mem_warmup, profiling.mem_steps, folder.profiling)
        yield Trace(profiling.profile_warmup, profiling.profile_steps, folder.profiling)

    store = CheckpointStore(folder.checkpoints)
    saver = Saver(store, config.checkpoint, run.corpus.tokenizer, world.background_group)
    evaluation = Evaluation(config.eval, folder, _held_out(run))
    yield Spikes(config.optim.spikes, config.logging.freq, saver, folder)
    yield Checkpoints(saver, run.manifest, evaluation.has_work)
    if not evaluation.has_work:
        return
    if config.async_eval_gpus is None:
        yield InlineEvaluations(partial(evaluation.settle, world=world), saver, folder)
    else:
        cluster = _cluster(run, config.async_eval_gpus) if world.is_main else None
        yield AsyncEvaluations(evaluation.settle_as_job, saver, folder, cluster)


def _open_documents(run: Preflight, world: World) -> dict[str, Documents]:
    vocab_size, lanes = run.manifest.model.vocab_size or 0, run.config.data.rows_per_update
    documents = run.corpus.training(vocab_size, world.rank, world.size)
    for source in _held_out(run):
        source.open_validation(vocab_size)
    for name in (name for name in documents if len(documents[name]) < lanes):
        logger.warning(
            "The source %s has %d document(s) for %d rows, so rows of a batch repeat each other. "
            "data.text_unit=paragraph splits a text file.",
            *(name, len(documents[name]), lanes),
        )
    return documents


def _held_out(run: Preflight) -> list[Source]:
    if not (run.config.eval.enabled and run.config.eval.validation):
        return []
    if without := [name for name, each in run.corpus.sources.items() if not each.has_validation]:
        logger.warning(
            "No validation loss for %s: add a *.val.* file, or set data.split.", ", ".join(without)
        )
    return run.corpus.held_out


def _cluster(run: Preflight, gpus: int) -> Cluster:
    config, minutes = run.config, run.config.eval.timeout_minutes
    if SlurmCluster.is_reachable():
        return SlurmCluster(run.folder, eval_request(config.launcher, config.name, gpus, minutes))
    return LocalCluster.beside_training(
        run.folder, gpus, minutes, torch.cuda.device_count(), config.eval.generator.tp_size
    )
