"""Builds the models that a run trains or consults, and their executors."""

from dataclasses import replace

import torch

from bytelatent.api.planning import setting_of
from bytelatent.api.preflight import Preflight
from bytelatent.config.layouts import Arrangement
from bytelatent.core.errors import UserError
from bytelatent.core.precision import DTYPES
from bytelatent.core.protocols import Executor, Objective
from bytelatent.models.blt.model import ByteLatent, Room
from bytelatent.models.building import on_meta
from bytelatent.models.config import ModelConfig
from bytelatent.models.decoder import Decoder
from bytelatent.models.lora import adapt
from bytelatent.models.lora_config import LoraConfig
from bytelatent.objectives.next_token import NextToken
from bytelatent.parallel.config import DistributedConfig
from bytelatent.parallel.passes import parallelize
from bytelatent.parallel.world import World
from bytelatent.planning.headroom import SPENDING, spend_headroom
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.locate import find_origin, locate, origin_of
from bytelatent.pretrained.patchers import PREFIX
from bytelatent.pretrained.references import reference_of
from bytelatent.pretrained.starting import fill_from, load_adapters
from bytelatent.train.executor import ForwardPass, PlainExecutor
from bytelatent.train.pipeline import PipelineExecutor


def find_start(run: Preflight) -> Pretrained | None:
    """The weights that the run needs besides a checkpoint's, fetched and checked."""
    config, manifest = run.config, run.manifest
    if manifest.base:
        start = find_origin(manifest.base, manifest.model, config.init_from)
    elif run.resumes:
        return None
    elif config.init_from:
        start = locate(config.init_from)
    else:
        start = find_origin(origin_of(None, config.seed), manifest.model)
    read = start.open_weights()
    return replace(start, open_weights=lambda: read)


def adapted(config: ModelConfig, lora: LoraConfig) -> Decoder:
    """On the meta device."""
    adapt(model := on_meta(config), lora)
    return model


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


def materialize(model: Decoder, run: Preflight, world: World) -> None:
    """Its parameters are still to be filled."""
    config, stages = run.config, run.pipeline.stages_of(world.pipeline_rank).values()
    shapes_vary = config.objective.reads != "text" and not config.data.packing
    parallelize(model, settled_distributed(run, world), world, stages, shapes_vary)
    if isinstance(model, ByteLatent) and (config.patching.max_patches or not shapes_vary):
        room = config.patching.room(config.data.seq_len, model.blt.patcher)
        model.room = Room(room, config.distributed.compile or world.device.type == "cuda")


def fill_start(model: Decoder, run: Preflight, start: Pretrained) -> None:
    """On a resume, only what checkpoints leave out."""
    lora = run.config.lora
    names = [name for name in model.state_dict() if not (run.resumes and lora.is_trained(name))]
    names = [name for name in names if not (run.entropy and name.startswith(PREFIX))]
    if run.entropy:
        run.entropy.open_weights()(model.get_submodule(PREFIX.rstrip(".")).state_dict())
    fill_from(model, names, start, run.config.seed, lora)
    if lora.load and not run.resumes:
        if (open_adapters := locate(lora.load).open_adapters) is None:
            raise UserError(
                f"lora.load={lora.load} has no adapters. For a whole model, use init_from."
            )
        load_adapters(model, open_adapters(), lora)


def build_executor(model: Decoder, objective: Objective, run: Preflight, world: World) -> Executor:
    distributed = settled_distributed(run, world)
    forward = ForwardPass(model, objective, DTYPES[distributed.model_dtype], run.config.seed, world)
    if run.pipeline.ranks > 1:
        return PipelineExecutor(forward, run.pipeline, distributed)
    return PlainExecutor(
        forward,
        keeps_weights=distributed.reshard_after_forward is False,
        holds_gradients=distributed.reduce_each_microbatch is False,
    )


def build_reference(run: Preflight, world: World) -> Executor:
    """In the policy's layout, and as small as the policy if that is quantized."""
    with world.together():
        reference = reference_of(run.manifest)
    lora = run.config.lora
    lora = lora.model_copy(update={"local_layers": 0}) if lora.quantize else LoraConfig()
    model = adapted(reference.model, lora)
    materialize(model.requires_grad_(False), run, world)
    with world.together():
        if run.fills_weights:
            fill_from(model, list(model.state_dict()), reference.base, run.config.seed, lora)
        if reference.low_rank:
            load_adapters(model, reference, lora)
    return build_executor(model, NextToken(), run, world)
