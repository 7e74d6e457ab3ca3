"""Fills tensors, sharded or not, from a source that can give any region of them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)
Region = tuple[slice, ...]
# A parameter's name and a region of it -> the values, so that no rank reads beyond its shard.
WeightSource = Callable[[str, Region], Tensor]


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def with_local_shard(like: Tensor, shard: Tensor) -> Tensor:
    """`shard` as this rank's part of a tensor that is sharded as `like` is. It is not copied, and
    may have another dtype or lie in the host's memory, which `DTensor.from_local` would undo."""
    if not isinstance(like, DTensor):
        return shard
    assert like._spec.tensor_meta is not None
    spec = replace(like._spec, tensor_meta=like._spec.tensor_meta._replace(dtype=shard.dtype))
    return DTensor(shard, spec, requires_grad=False)


def whole(tensor: Tensor) -> Tensor:
    """Collective, for a sharded tensor."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def compute_weight(parameter: MaybeTensor) -> MaybeTensor:
    """What this rank computes with. Ranks that hold the same values see different tokens or heads,
    so their gradients are marked to be summed."""
    if not isinstance(parameter, DTensor):
        return parameter
    gradients = [Partial() if each.is_replicate() else each for each in parameter.placements]
    return parameter.to_local(grad_placements=gradients)


def count_copies(tensor: Tensor) -> int:
    """How many ranks of its mesh hold this rank's part."""
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if placement.is_replicate())


def region_of(tensor: Tensor) -> Region:
    """This rank's part."""
    offsets = [0] * tensor.ndim
    if isinstance(tensor, DTensor):
        offsets = tensor.__create_chunk_list__()[0].offsets
    sizes = local_shard(tensor).shape
    return tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))


@torch.no_grad()
def fill(tensors: Mapping[str, Tensor], source: WeightSource) -> None:
    for name, tensor in tensors.items():
        if (shard := local_shard(tensor)).numel():
            shard.copy_(source(name, region_of(tensor)))
