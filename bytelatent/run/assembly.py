"""Builds the loop from a resolved run."""

import logging

import torch

from bytelatent.checkpoint.tensors import CheckpointTensors
from bytelatent.core.built_ins import OPTIMIZERS
from bytelatent.core.precision import DTYPES
from bytelatent.core.protocols import BatchSource, Objective
from bytelatent.models.decoder import Decoder
from bytelatent.models.ops.kernels import check_trainable, check_xformers
from bytelatent.models.self_check import check_own_parts
from bytelatent.objectives.building import build_objective
from bytelatent.optim.optimizer import Optimizer, Rule
from bytelatent.optim.self_check import check_optimizer
from bytelatent.parallel.device import peak_flops
from bytelatent.parallel.float8 import check_float8
from bytelatent.parallel.world import World
from bytelatent.run.attention_choice import choose_attention
from bytelatent.run.feature import features_of
from bytelatent.run.models import build_executor, describe_headroom, materialize, whole_model
from bytelatent.run.own_callbacks import build_own_callbacks
from bytelatent.run.preflight import Preflight, check_own_tasks
from bytelatent.run.starting import fill_start, find_start
from bytelatent.system.gpus import is_emulated
from bytelatent.train.loop import Loop
from bytelatent.train.pipeline import borrowed_parameters
from bytelatent.train.watchdog import Watchdog

logger = logging.getLogger(__name__)


def check_parts(run: Preflight, world: World) -> None:
    """Collective. What can refuse the run, now that there is a device but no work done yet."""
    config = run.config
    check_trainable(config.model.attn_impl, world.device)
    if config.model.attn_impl == "xformers":
        with world.together():
            check_xformers(
                run.manifest.model,
                DTYPES[config.distributed.precision_on(world.device.type)],
                world.device,
            )
    if config.distributed.float8:
        check_float8(world.device)
    with world.together():
        if config.eval.validates:
            for feature in features_of(config):
                feature.check_validation(run)
        whole_model(run)
        if world.is_main:
            check_own_tasks(config)
            _run_self_checks(run, world)


def build_loop(run: Preflight, world: World, objective: Objective | None = None) -> Loop:
    """Collective. Everything that can refuse the run comes before anything that takes memory.

    `objective` takes the place of the config's.
    """
    config, features = run.config, features_of(run.config)
    with world.together():
        start = find_start(run)
        model = whole_model(run)
        objective = objective or build_objective(
            config.objective, run.manifest.model, run.corpus.tokenizer, config.seed
        )
        for feature in features:
            objective = feature.extend_objective(objective, run)
        own_callbacks = build_own_callbacks(config)
        if start and run.fills_weights and world.is_main and not run.resumes:
            for feature in features:
                feature.check_start(start, run)
    [make_source] = filter(None, (feature.open_source(run, world) for feature in features))

    flops_per_token = model.flops_per_token(config.data.seq_len)
    model.attn_impls = choose_attention(config, run.manifest.model, world)
    if world.device.type == "cuda":
        logger.info("With the memory of these GPUs, the run has %s.", describe_headroom(run, world))
    materialize(model, run, world)
    executor = build_executor(model, objective, run, world)
    source = make_source(model, executor)
    for feature in features:
        source = feature.extend_source(source, model, run, world)

    own_peak = peak_flops(world.device, DTYPES[config.distributed.precision_on(world.device.type)])
    timeout_minutes = config.distributed.timeout_minutes if world.size > 1 else None
    loop = Loop(
        model,
        source,
        objective,
        executor,
        _build_optimizer(model, source, run, world),
        world,
        Watchdog(timeout_minutes, run.folder, world.rank),
        config.steps,
        flops_per_token,
        peak_flops=world.sum_numbers({"peak": own_peak})["peak"],
        own_callbacks=own_callbacks,
        step=run.manifest.step,
        tokens=run.manifest.tokens,
    )
    for feature in features:
        feature.complete_loop(loop, run)

    with world.together():
        if start and run.fills_weights:
            fill_start(model, run, start)
        if run.resumes:
            loop.restore(CheckpointTensors(run.resumes))
    return loop


def _build_optimizer(
    model: Decoder, source: BatchSource, run: Preflight, world: World
) -> Optimizer:
    config = run.config
    rules: list[Rule] = []
    for feature in features_of(config):
        rules.extend(feature.rules(model, source, run, world))
    return Optimizer(
        config.optim,
        model,
        config.steps,
        width_ratio=model.config.width_ratio,
        offload=config.distributed.offload_optimizer,
        borrowed=borrowed_parameters(run.pipeline, world.pipeline_rank),
        rules=rules,
        seed=config.seed,
        rows_in=config.data.rows_in,
    )


def _run_self_checks(run: Preflight, world: World) -> None:
    device = torch.device("cpu") if is_emulated() else world.device  # They need real values.
    check_own_parts(run.manifest.model, device)
    for name in run.config.optim.optimizer_names:
        if not OPTIMIZERS.is_built_in(name):
            check_optimizer(
                name, run.config.optim, device, world.size, run.layout.splits_parameters
            )
