"""Fits an unchanged model to the ranks. No pass renames a parameter."""

import logging
import warnings
from collections.abc import Collection
from functools import partial

from torch import nn
from torch.distributed._symmetric_memory import enable_symm_mem_for_group
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from bytelatent.core.precision import DTYPES
from bytelatent.models.decoder import Decoder
from bytelatent.models.ops.cross_entropy import compiled_loss
from bytelatent.models.stage import Stage
from bytelatent.parallel import memory
from bytelatent.parallel.axes import Axis, axes_of, even_shards
from bytelatent.parallel.config import DistributedConfig
from bytelatent.parallel.fla import use_fla_kernels
from bytelatent.parallel.float8 import use_float8
from bytelatent.parallel.fusing import fuse_kernels
from bytelatent.parallel.mesh import Mesh
from bytelatent.parallel.offloading import offloaded
from bytelatent.parallel.tensor import has_parameters
from bytelatent.parallel.world import World
from bytelatent.system.compilers import allow_many_graphs, missing_build_tool

logger = logging.getLogger(__name__)


def parallelize(
    model: Decoder,
    config: DistributedConfig,
    world: World,
    stages: Collection[Stage],
    shapes_vary: bool = False,
) -> None:
    """Takes a model on the meta device, and leaves it on the real one with empty parameters."""
    mesh = Mesh(world)
    axes = axes_of(mesh)
    model.keep(stages)
    model.in_lockstep = world.is_distributed
    for axis in axes:
        axis.split(model, for_training=True)
    if config.float8:
        use_float8(model, config.float8, world.device)
    uses_fla = world.device.type == "cuda" and use_fla_kernels(model, config, world)
    _wrap_blocks(model, config, world, axes, shapes_vary, uses_fla)
    if world.is_distributed:
        _shard_for_training(model, config, mesh, axes)
    model.to_empty(device=world.device)
    if not world.is_distributed:
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.grad_dtype = DTYPES[config.gradient_dtype]


def parallelize_for_inference(model: Decoder, world: World) -> None:
    """The same without gradients, for rows of any length."""
    mesh = Mesh(world)
    axes = axes_of(mesh)
    model.in_lockstep = world.layout.shares_weights
    for axis in axes:
        axis.split(model, for_training=False)
    for axis in axes:
        axis.shard_own_modules(model, reshards=True, policy=None)
    if world.layout.shards > 1:
        shard = partial(
            fully_shard,
            mesh=mesh.sharding,
            shard_placement_fn=even_shards(model, world.layout.shards),
            ignored_params={each for axis in axes for each in axis.own_parameters(model)},
        )
        for module in (*_with_parameters(model), model):
            shard(module, reshard_after_forward=True)
    model.to_empty(device=world.device)


def _with_parameters(model: Decoder) -> list[nn.Module]:
    return [unit.module for unit in model.units if has_parameters(unit.module)]


def _wrap_blocks(
    model: Decoder,
    config: DistributedConfig,
    world: World,
    axes: list[Axis],
    shapes_vary: bool,
    uses_fla: bool,
) -> None:
    """Wrapping `forward` rather than the module keeps names, and keeps hooks out of the graph."""
    compiles = config.compile and _can_compile()
    uses_xformers = model.config.attn_impl == "xformers"
    has_breaks = uses_xformers or uses_fla or any(axis.breaks_graphs for axis in axes)
    # All blocks share one graph, so the time to compile does not grow with depth.
    compiled = partial(
        memory.compiled, dynamic=None if shapes_vary else False, disable=not compiles
    )
    if config.async_tp and world.layout.tensor > 1 and world.device.type == "cuda":
        with warnings.catch_warnings(action="ignore"):  # deprecated, but the pass still asks
            enable_symm_mem_for_group(Mesh(world).tensor.get_group().group_name)
        compiled = partial(compiled, options={"_micro_pipeline_tp": True})
    if compiles:
        allow_many_graphs()
    for block, layer, *_ in (unit for unit in model.units if not unit.is_table):
        forward: memory.Forward = type(block).forward
        # A break in the graph inside recomputation would leave the whole block uncompiled.
        forward = compiled(forward) if has_breaks else forward
        learns = any(parameter.requires_grad for parameter in block.parameters())
        recomputation = config.recomputation_of(layer) if learns else None
        if recomputation == "full":
            forward = memory.recomputed(forward)
        elif recomputation == "selective":
            forward = memory.selectively_recomputed(forward, config.recompute_operations)
        forward = forward if has_breaks else compiled(forward)
        if config.offload_activations:
            forward = offloaded(forward)
        block.forward = partial(forward, block)  # so a deep copy runs its own blocks
    if compiles and world.device.type == "cuda":  # A CPU's own softmax is as fast, and in place.
        model.loss_kernel = compiled_loss()
        if any(map(config.fuses, range(model.config.n_layers))):
            fuse_kernels(model, config, world)


def _can_compile() -> bool:
    if missing := missing_build_tool():
        logger.warning("torch.compile needs %s. Training uncompiled, which is slower.", missing)
    return not missing


def _shard_for_training(
    model: Decoder, config: DistributedConfig, mesh: Mesh, axes: list[Axis]
) -> None:
    layout, blocks = mesh.world.layout, _with_parameters(model)
    dtype = DTYPES[config.precision_on(mesh.world.device.type)]
    # Inputs are not cast, since rotary angles must stay in fp32.
    policy = MixedPrecisionPolicy(dtype, DTYPES[config.gradient_dtype], cast_forward_inputs=False)
    evenly = even_shards(model, layout.shards)
    shard = partial(fully_shard, mesh=mesh.sharding, mp_policy=policy, shard_placement_fn=evenly)
    # A pipeline would gather its weights for every microbatch, and zero-bubble would lose them.
    is_whole = layout.pipeline == 1
    reshards = layout.shards > 1 and is_whole and config.reshard_after_forward is not False
    for axis in axes:
        axis.shard_own_modules(model, reshards, policy)
    for block in blocks[:-1]:
        shard(block, reshard_after_forward=reshards)
    # The embedding stays in the root, which is gathered first and reduced last. On its own, the
    # head is gathered while the blocks run, and its gradient is reduced while their backward does.
    head = [model.separate_head] if is_whole and model.separate_head else []
    for needed_again_at_once in (*blocks[-1:], *head, model):
        shard(needed_again_at_once, reshard_after_forward=False)
    if layout.shards > 1 and is_whole:
        optional = [unit.module for unit in model.units if unit.is_only_trained]
        for axis in axes:
            axis.after_sharding([block for block in blocks if block not in optional])
    for module in model.modules():
        if isinstance(module, FSDPModule):
            # The loss is divided by global counts already, so gradients are summed, not averaged.
            # Where there is one rank the two are the same, and FSDP would copy them to divide by 1.
            if mesh.sharding.size() > 1:
                module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
