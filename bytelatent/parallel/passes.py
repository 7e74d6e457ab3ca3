"""Fits an unchanged model to the ranks. No pass renames a parameter."""

import logging
import os
import shutil
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from bytelatent.core.precision import DTYPES
from bytelatent.models.decoder import Decoder
from bytelatent.parallel.config import DistributedConfig
from bytelatent.parallel.world import World

logger = logging.getLogger(__name__)

_COSTLY_TO_RECOMPUTE = [
    torch.ops.aten.mm.default,
    torch.ops.aten.addmm.default,
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
    torch.ops.higher_order.flex_attention,
]


def parallelize(model: Decoder, config: DistributedConfig, world: World) -> None:
    """Takes a model on the meta device, and leaves it on the real one with empty parameters."""
    if config.full_activation_checkpointing:
        _wrap_blocks(model, _recomputed)
    elif config.selective_activation_checkpointing:
        contexts = partial(create_selective_checkpoint_contexts, _COSTLY_TO_RECOMPUTE)
        _wrap_blocks(model, partial(_recomputed, context_fn=contexts))
    if config.compile:
        _compile(model, world.device)
    if world.is_distributed:
        _shard(model, config, world)
    model.to_empty(device=world.device)


def _wrap_blocks(model: Decoder, wrap: Callable[[Any], Any]) -> None:
    # Wrapping `forward` rather than the module keeps names, and keeps hooks out of the graph.
    for block in model.blocks.values():
        block.forward = wrap(block.forward)  # type: ignore[method-assign]


def _recomputed(forward: Callable[..., Tensor], **options: Any) -> Callable[..., Tensor]:
    def recomputed_forward(*inputs: Any) -> Tensor:
        return checkpoint(forward, *inputs, use_reentrant=False, **options)

    return recomputed_forward


def _compile(model: Decoder, device: torch.device) -> None:
    if missing := _missing_build_tool():
        logger.warning("torch.compile needs %s. Training uncompiled, which is slower.", missing)
        return
    # All blocks share one graph, so the time to compile does not grow with depth.
    _wrap_blocks(model, partial(torch.compile, dynamic=False))
    if device.type == "cuda":  # a CPU's own softmax is as fast, and works in place
        model.loss_kernel = torch.compile(model.loss_kernel)


def _missing_build_tool() -> str | None:
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
    if not any(map(shutil.which, compilers)):
        return f"a C++ compiler ({' or '.join(compilers)}), and there is none"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's C headers (python3-dev), which are not installed"
    return None


def _shard(model: Decoder, config: DistributedConfig, world: World) -> None:
    shape = config.mesh_shape(world.size)
    mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=("replicate", "shard"))
    # Inputs are not cast, since rotary angles must stay in fp32.
    policy = MixedPrecisionPolicy(
        DTYPES[config.model_dtype], reduce_dtype=torch.float32, cast_forward_inputs=False
    )
    *inner, last = model.blocks.values()
    shard = partial(fully_shard, mesh=mesh if shape[0] > 1 else mesh["shard"], mp_policy=policy)
    for block in inner:
        shard(block, reshard_after_forward=shape[1] > 1)
    for needed_again_at_once in (last, model):
        shard(needed_again_at_once, reshard_after_forward=False)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            # The loss is divided by global counts already, so gradients are summed, not averaged.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
