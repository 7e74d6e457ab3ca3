"""Tensor parallelism (https://arxiv.org/abs/1909.08053), by what the modules state."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from bytelatent.core.built_ins import AXES
from bytelatent.core.groups import ALONE, Group
from bytelatent.models.decoder import Decoder
from bytelatent.models.splits import TensorSplit
from bytelatent.parallel.axes import Axis


@AXES.register("tensor")
class TensorAxis(Axis):
    def split(self, model: Decoder, for_training: bool) -> None:
        """In training, each rank keeps only its share of the tokens between matmuls."""
        distribute_parameters(model, self.mesh.tensor)
        group = Group.of(self.mesh.tensor.get_group())
        split = TensorSplit(group, group if for_training else ALONE)
        # A part that is made of buffers alone stays whole on every rank.
        constant_parts = [part for part in model.children() if not has_parameters(part)]
        whole = {module for part in constant_parts for module in part.modules()}
        for module in model.modules():
            if isinstance(getattr(module, "split", None), TensorSplit) and module not in whole:
                module.split = split  # type: ignore[assignment]


def distribute_parameters(part: nn.Module, mesh: DeviceMesh, *first: Placement) -> None:
    """The axis of the mesh that follows the `first`, if there is one, is the tensor ranks'."""
    for module in part.modules():
        shard_dims = getattr(module, "shard_dims", {})
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(parameter, DTensor):
                continue
            last = Shard(shard_dims[name] % parameter.ndim) if name in shard_dims else Replicate()
            placements = [*first, last][: mesh.ndim]
            distributed = distribute_tensor(parameter, mesh, placements, src_data_rank=None)
            module.register_parameter(name, nn.Parameter(distributed, parameter.requires_grad))


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
