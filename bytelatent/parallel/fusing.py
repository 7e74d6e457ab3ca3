"""Hands a compiled block's modules the fused forms that work on this GPU."""

import logging
from functools import cache

import torch

from bytelatent.core.precision import DTYPES
from bytelatent.models.attention import Attention
from bytelatent.models.block import Block
from bytelatent.models.config import ModelConfig
from bytelatent.models.decoder import Decoder
from bytelatent.models.feed_forward import FeedForward
from bytelatent.models.ops.fused.fusion import Fusion
from bytelatent.parallel.config import DistributedConfig
from bytelatent.parallel.world import World
from bytelatent.system.gpus import is_emulated

logger = logging.getLogger(__name__)


def fuse_kernels(model: Decoder, config: DistributedConfig, world: World) -> None:
    """Collective. A kernel that fails its trial on any rank gives way on all."""
    from bytelatent.models.ops.fused.trial import KERNELS  # Only a CUDA build of torch has Triton.

    if model.config.own_parts:
        return  # A user's own part may change in place what a kernel keeps for its backward pass.
    dtype, is_timed = DTYPES[config.precision_on("cuda")], not config.deterministic
    mine = _faults(model.config.model_dump_json(), config.tp_size, dtype, world.device, is_timed)
    everyones, kernels = world.gather(mine), {}
    for name in mine:
        if fault := next(filter(None, (faults[name] for faults in everyones)), None):
            logger.warning("The fused kernel %s gives way to the plain form: %s.", name, fault)
        else:
            kernels[name] = KERNELS[name]

    fusion = Fusion(joins_projections=True, **kernels)
    for unit in model.units:
        if isinstance(unit.module, Block) and config.fuses(unit.layer):
            fuse_block(unit.module, fusion)


def fuse_block(block: Block, fusion: Fusion) -> None:
    block.fusion = fusion
    for module in block.modules():
        # Keys and values that leave the block would keep the queries' buffer alive with them.
        if isinstance(module, FeedForward | Attention) and not (
            block.lends_keys and module is block.attention
        ):
            module.fusion = fusion


@cache
def _faults(
    model: str, tensor_ranks: int, dtype: torch.dtype, device: torch.device, is_timed: bool
) -> dict[str, str | None]:
    """For each kernel that the model can use. A process tries them once for all its runs."""
    from bytelatent.models.ops.fused.trial import find_fault, trials_for

    trials = trials_for(ModelConfig.model_validate_json(model), tensor_ranks, dtype, device)
    if is_emulated():  # There are no values to compare.
        return dict.fromkeys(trials)
    return {name: find_fault(trial, is_timed) for name, trial in trials.items()}
