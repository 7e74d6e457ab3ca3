"""Expert parallelism (https://arxiv.org/abs/2006.16668): ranks share out each layer's experts."""

from itertools import pairwise

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from bytelatent.core.built_ins import AXES
from bytelatent.core.groups import Group
from bytelatent.models.decoder import Decoder
from bytelatent.models.moe.experts import Experts
from bytelatent.parallel.axes import Axis, even_shards
from bytelatent.parallel.tensor import distribute_parameters


@AXES.register("expert")
class ExpertAxis(Axis):
    @property
    def breaks_graphs(self) -> bool:
        return True

    def split(self, model: Decoder, for_training: bool) -> None:
        # All ranks make the groups together, even those whose pipeline stages have no experts.
        expert_mesh = self.mesh.experts
        for experts in _experts_of(model):
            distribute_parameters(experts, expert_mesh, Shard(0))
            experts.holders = Group.of(expert_mesh.get_group("expert"))
            # The sizes of its messages are known only once the tokens are routed.
            experts.forward = torch.compiler.disable(experts.forward)  # type: ignore[method-assign]

    def shard_own_modules(
        self, model: Decoder, reshards: bool, policy: MixedPrecisionPolicy | None
    ) -> None:
        """Among the ranks that have the same experts."""
        shards = self.mesh.world.layout.expert_shards
        if shards == 1 and policy is None:
            return  # There is nothing to gather, to cast or to reduce.
        evenly = even_shards(model, shards)
        for experts in _experts_of(model):
            fully_shard(
                experts,
                mesh=self.mesh.expert_sharding,
                shard_placement_fn=evenly,
                reshard_after_forward=reshards and shards > 1,
                mp_policy=policy or MixedPrecisionPolicy(),
            )

    def own_parameters(self, model: Decoder) -> set[nn.Parameter]:
        return {each for experts in _experts_of(model) for each in experts.parameters()}

    def after_sharding(self, blocks: list[nn.Module]) -> None:
        """FSDP overlaps its gathers only while the host runs ahead, which split experts prevent."""
        sharded: list[list[FSDPModule]] = [
            [each for each in block.modules() if isinstance(each, FSDPModule)] for block in blocks
        ]
        for earlier, later in pairwise(sharded):
            earlier[0].set_modules_to_forward_prefetch(later)
            later[0].set_modules_to_backward_prefetch(earlier)


def _experts_of(model: Decoder) -> list[Experts]:
    return [each for each in model.modules() if isinstance(each, Experts)]
