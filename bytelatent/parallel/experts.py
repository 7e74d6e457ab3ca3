"""Expert parallelism, and what the other axes need to know of experts."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard

from bytelatent.core.groups import Group
from bytelatent.core.roles import parameter_roles
from bytelatent.models.decoder import Decoder
from bytelatent.models.moe.experts import Experts
from bytelatent.parallel.mesh import Mesh
from bytelatent.parallel.tensor import distribute_parameters


def split_experts(model: Decoder, mesh: Mesh) -> None:
    # All ranks make the groups together, even those whose pipeline stages have no experts.
    expert_mesh = mesh.experts
    for experts in (each for each in model.modules() if isinstance(each, Experts)):
        distribute_parameters(experts, expert_mesh, Shard(0))
        experts.holders = Group.of(expert_mesh.get_group("expert"))
        # The sizes of its messages are known only once the tokens are routed.
        experts.forward = torch.compiler.disable(experts.forward)  # type: ignore[method-assign]


def shard_split_experts(model: Decoder, mesh: Mesh, **options: Any) -> None:
    """By FSDP, among the ranks that have the same experts."""
    evenly = even_shards(model, mesh.world.layout.expert_shards)
    for experts in _split_experts_of(model):
        fully_shard(experts, mesh=mesh.expert_sharding, shard_placement_fn=evenly, **options)


def split_parameters(model: Decoder) -> set[nn.Parameter]:
    return {each for experts in _split_experts_of(model) for each in experts.parameters()}


def _split_experts_of(model: Decoder) -> list[Experts]:
    return [each for each in model.modules() if isinstance(each, Experts) and each.holders.size > 1]


def even_shards(model: Decoder, shards: int) -> Callable[[nn.Parameter], Shard]:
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


def prefetch_explicitly(blocks: list[nn.Module]) -> None:
    """FSDP overlaps its gathers only while the host runs ahead, which split experts prevent."""
    sharded: list[list[FSDPModule]] = [
        [each for each in block.modules() if isinstance(each, FSDPModule)] for block in blocks
    ]
    for earlier, later in pairwise(sharded):
        earlier[0].set_modules_to_forward_prefetch(later)
        later[0].set_modules_to_backward_prefetch(earlier)
