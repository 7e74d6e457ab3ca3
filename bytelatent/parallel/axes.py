"""An axis of parallelism, as a pass over a model that has no storage yet."""

from collections.abc import Callable

from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Shard

from bytelatent.core.built_ins import AXES
from bytelatent.core.roles import parameter_roles
from bytelatent.models.decoder import Decoder
from bytelatent.parallel.mesh import Mesh


class Axis:
    """Its hooks are called in this order, on every rank."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh

    @property
    def breaks_graphs(self) -> bool:
        """Whether it does work in a block that cannot be compiled."""
        return False

    def split(self, model: Decoder, for_training: bool) -> None:
        raise NotImplementedError

    def shard_own_modules(
        self, model: Decoder, reshards: bool, policy: MixedPrecisionPolicy | None
    ) -> None:
        """Applies FSDP to the modules that other ranks share than the rest of the model.

        Without gradients there is no `policy`.
        """

    def own_parameters(self, model: Decoder) -> set[nn.Parameter]:
        """Those of these modules."""
        return set()

    def after_sharding(self, blocks: list[nn.Module]) -> None:
        """Is called where FSDP gathers each block as it is needed."""


def axes_of(mesh: Mesh) -> list[Axis]:
    """Those that have more than one rank."""
    layout = mesh.world.layout
    names = [name for name in AXES.built_in_names if getattr(layout, name) > 1]
    return [axis(mesh) for axis in AXES.among(names)]


def even_shards(model: Decoder, shards: int) -> Callable[[nn.Parameter], Shard]:
    """Tells FSDP along which dimension to shard each parameter."""
    roles = parameter_roles(model)
    stacks = {parameter for name, parameter in model.named_parameters() if roles[name].is_stack}

    def placement_of(parameter: nn.Parameter) -> Shard:
        # A stack is cut within its matrices, since there may be fewer of them than shards.
        taken = parameter.placements if isinstance(parameter, DTensor) else ()
        for dim in range(1, parameter.ndim) if parameter in stacks else ():
            if Shard(dim) not in taken and parameter.shape[dim] % shards == 0:
                return Shard(dim)
        return Shard(0)

    return placement_of
