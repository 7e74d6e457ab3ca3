"""Fits an unchanged model to the ranks. No pass renames a parameter."""

import logging
import warnings
from collections.abc import Callable, Collection
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed._symmetric_memory import enable_symm_mem_for_group
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from bytelatent.core.compilers import allow_many_graphs, missing_build_tool
from bytelatent.core.groups import ALONE, Group
from bytelatent.core.precision import DTYPES
from bytelatent.core.roles import parameter_roles
from bytelatent.models.cross_entropy import compiled_loss
from bytelatent.models.decoder import Decoder
from bytelatent.models.feed_forward import Experts
from bytelatent.models.routing import Router
from bytelatent.models.splits import TensorSplit
from bytelatent.models.stage import Stage
from bytelatent.parallel import memory
from bytelatent.parallel.config import DistributedConfig
from bytelatent.parallel.context import ContextParallel
from bytelatent.parallel.float8 import use_float8
from bytelatent.parallel.fusing import fuse_kernels
from bytelatent.parallel.mesh import Mesh
from bytelatent.parallel.offloading import offloaded
from bytelatent.parallel.world import World

logger = logging.getLogger(__name__)


def parallelize(
    model: Decoder,
    config: DistributedConfig,
    world: World,
    stages: Collection[Stage],
    shapes_vary: bool = False,
) -> None:
    """Takes a model on the meta device, and leaves it on the real one with empty parameters."""
    mesh, layout = Mesh(world), world.layout
    model.keep(stages)
    model.in_lockstep = world.is_distributed
    _split(model, mesh, splits_stream=True)
    if config.float8:
        use_float8(model, config.float8, world.device)
    if layout.context > 1:
        model.context = ContextParallel(mesh)
        for router in (each for each in model.modules() if isinstance(each, Router)):
            router.context = model.context
    _wrap_blocks(model, config, world, shapes_vary)
    if world.is_distributed:
        _shard_for_training(model, config, mesh)
    model.to_empty(device=world.device)
    if not world.is_distributed:
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.grad_dtype = DTYPES[config.gradient_dtype]


def parallelize_for_inference(model: Decoder, world: World) -> None:
    """The same without gradients, for rows of any length."""
    mesh = Mesh(world)
    model.in_lockstep = world.layout.shards * world.layout.expert > 1
    _split(model, mesh, splits_stream=False)
    if world.layout.expert_shards > 1:
        _shard_split_experts(model, mesh, reshard_after_forward=True)
    if world.layout.shards > 1:
        shard = partial(
            fully_shard,
            mesh=mesh.sharding,
            shard_placement_fn=_even_shards(model, world.layout.shards),
            ignored_params={p for each in _split_experts_of(model) for p in each.parameters()},
        )
        for module in (*_with_parameters(model), model):
            shard(module, reshard_after_forward=True)
    model.to_empty(device=world.device)


def _split(model: Decoder, mesh: Mesh, splits_stream: bool) -> None:
    if mesh.world.layout.expert > 1:
        _split_experts(model, mesh)
    if mesh.world.layout.tensor > 1:
        _split_tensors(model, mesh, splits_stream)


def _split_experts(model: Decoder, mesh: Mesh) -> None:
    # All ranks make the groups together, even those whose pipeline stages have no experts.
    expert_mesh = mesh.experts
    for experts in (each for each in model.modules() if isinstance(each, Experts)):
        _cut(experts, expert_mesh, Shard(0))
        experts.holders = Group.of(expert_mesh.get_group("expert"))
        # The sizes of its messages are known only once the tokens are routed.
        experts.forward = torch.compiler.disable(experts.forward)  # type: ignore[method-assign]


def _split_tensors(model: Decoder, mesh: Mesh, splits_stream: bool) -> None:
    _cut(model, mesh.tensor)
    group = Group.of(mesh.tensor.get_group())
    constant = {
        each for part in model.children() if not _has_parameters(part) for each in part.modules()
    }
    for module in (
        each for each in model.modules() if hasattr(each, "split") and each not in constant
    ):
        module.split = TensorSplit(group, group if splits_stream else ALONE)  # type: ignore[assignment]


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _with_parameters(model: Decoder) -> list[nn.Module]:
    return [unit.module for unit in model.units if _has_parameters(unit.module)]


def _cut(part: nn.Module, mesh: DeviceMesh, *first: Placement) -> None:
    """The axis of the mesh that follows the `first`, if there is one, is the tensor ranks'."""
    for module in part.modules():
        cuts = getattr(module, "cuts", {})
        for name, entire in module.named_parameters(recurse=False):
            if not isinstance(entire, DTensor):
                last = Shard(cuts[name] % entire.ndim) if name in cuts else Replicate()
                cut = distribute_tensor(
                    entire, mesh, [*first, last][: mesh.ndim], src_data_rank=None
                )
                module.register_parameter(name, nn.Parameter(cut, entire.requires_grad))


def _shard_split_experts(model: Decoder, mesh: Mesh, **options: Any) -> None:
    evenly = _even_shards(model, mesh.world.layout.expert_shards)
    for experts in _split_experts_of(model):
        fully_shard(experts, mesh=mesh.expert_sharding, shard_placement_fn=evenly, **options)


def _even_shards(model: Decoder, shards: int) -> Callable[[nn.Parameter], Shard]:
    """Tells FSDP along which dimension to shard each parameter."""
    roles = parameter_roles(model)
    stacks = {parameter for name, parameter in model.named_parameters() if roles[name].is_stack}

    def placement_of(parameter: nn.Parameter) -> Shard:
        # Experts are cut within their matrices, since there may be fewer of them than shards.
        taken = parameter.placements if isinstance(parameter, DTensor) else ()
        for dim in (1, 2) if parameter in stacks else ():
            if Shard(dim) not in taken and parameter.shape[dim] % shards == 0:
                return Shard(dim)
        return Shard(0)

    return placement_of


def _split_experts_of(model: Decoder) -> list[Experts]:
    return [each for each in model.modules() if isinstance(each, Experts) and each.holders.size > 1]


def _wrap_blocks(
    model: Decoder, config: DistributedConfig, world: World, shapes_vary: bool
) -> None:
    """Wrapping `forward` rather than the module keeps names, and keeps hooks out of the graph."""
    compiles = config.compile and _can_compile()
    uses_xformers = model.config.attn_impl == "xformers"
    has_breaks = world.layout.ring > 1 or world.layout.expert > 1 or uses_xformers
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
    for block, layer, _ in (unit for unit in model.units if not unit.is_table):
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


def _shard_for_training(model: Decoder, config: DistributedConfig, mesh: Mesh) -> None:
    layout, blocks = mesh.world.layout, _with_parameters(model)
    # Inputs are not cast, since rotary angles must stay in fp32.
    policy = MixedPrecisionPolicy(
        DTYPES[config.model_dtype], DTYPES[config.gradient_dtype], cast_forward_inputs=False
    )
    evenly = _even_shards(model, layout.shards)
    shard = partial(fully_shard, mesh=mesh.sharding, mp_policy=policy, shard_placement_fn=evenly)
    # A pipeline would gather its weights for every microbatch, and zero-bubble would lose them.
    is_whole = layout.pipeline == 1
    reshards = layout.shards > 1 and is_whole and config.reshard_after_forward is not False
    _shard_split_experts(
        model, mesh, mp_policy=policy, reshard_after_forward=reshards and layout.expert_shards > 1
    )
    for block in blocks[:-1]:
        shard(block, reshard_after_forward=reshards)
    # The embedding stays in the root, which is gathered first and reduced last. On its own, the
    # head is gathered while the blocks run, and its gradient is reduced while their backward does.
    head = [model.separate_head] if is_whole and model.separate_head else []
    for needed_again_at_once in (*blocks[-1:], *head, model):
        shard(needed_again_at_once, reshard_after_forward=False)
    if layout.shards > 1 and is_whole and layout.expert > 1:
        _prefetch_explicitly(blocks)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            # The loss is divided by global counts already, so gradients are summed, not averaged.
            # Where there is one rank the two are the same, and FSDP would copy them to divide by 1.
            if mesh.sharding.size() > 1:
                module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)


def _prefetch_explicitly(blocks: list[nn.Module]) -> None:
    """FSDP overlaps its gathers only while the host runs ahead, which split experts prevent."""
    sharded: list[list[FSDPModule]] = [
        [each for each in block.modules() if isinstance(each, FSDPModule)] for block in blocks
    ]
    for earlier, later in pairwise(sharded):
        earlier[0].set_modules_to_forward_prefetch(later)
        later[0].set_modules_to_backward_prefetch(earlier)
