"""Builds a run's model, fits it to the ranks, and gives it its executor."""

import torch

from bytelatent.config.layouts import Arrangement
from bytelatent.core.precision import DTYPES
from bytelatent.core.protocols import Executor, Objective
from bytelatent.models.building import on_meta
from bytelatent.models.decoder import Decoder
from bytelatent.optim.groups import freeze_groups
from bytelatent.parallel.config import DistributedConfig
from bytelatent.parallel.passes import parallelize
from bytelatent.parallel.world import World
from bytelatent.planning.headroom import SPENDING, spend_headroom
from bytelatent.run.feature import features_of
from bytelatent.run.preflight import Preflight
from bytelatent.run.setting import setting_of
from bytelatent.train.executor import ForwardPass, PlainExecutor
from bytelatent.train.pipeline import PipelineExecutor


def whole_model(run: Preflight) -> Decoder:
    """On the meta device, with all that it trains and freezes."""
    model = on_meta(run.manifest.model)
    for feature in features_of(run.config):
        feature.adapt(model, run)
    freeze_groups(model, run.config.optim.groups)
    return model


def materialize(model: Decoder, run: Preflight, world: World) -> None:
    """Collective. Leaves this rank its share, with parameters that are still to be filled."""
    stages = run.pipeline.stages_of(world.pipeline_rank).values()
    distributed = settled_distributed(run, world)
    parallelize(model, distributed, world, stages, run.config.has_rows_of_any_length)
    for feature in features_of(run.config):
        feature.after_parallelizing(model, run, world)


def build_executor(model: Decoder, objective: Objective, run: Preflight, world: World) -> Executor:
    distributed = settled_distributed(run, world)
    dtype = DTYPES[distributed.precision_on(world.device.type)]
    forward = ForwardPass(model, objective, dtype, run.config.seed, world)
    if run.pipeline.ranks > 1:
        return PipelineExecutor(forward, run.pipeline, distributed)
    return PlainExecutor(
        forward,
        keeps_weights=distributed.reshard_after_forward is False,
        holds_gradients=distributed.reduce_each_microbatch is False,
    )


def settled_distributed(run: Preflight, world: World) -> DistributedConfig:
    """Collective. With the keys that trade memory for speed set by the room that the GPUs have."""
    if world.device.type != "cuda":
        return run.config.distributed
    config = run.config.model_copy(update={"model": run.manifest.model})
    setting = setting_of(Arrangement(config, run.layout, run.pipeline))
    smallest = min(world.gather(torch.cuda.get_device_properties(world.device).total_memory))
    return spend_headroom(setting, smallest).distributed


def describe_headroom(run: Preflight, world: World) -> str:
    """Collective. As overrides, with which a user can repeat the choice or undo a part of it."""
    settled = settled_distributed(run, world)
    return " ".join(f"distributed.{key}={str(getattr(settled, key)).lower()}" for key in SPENDING)
