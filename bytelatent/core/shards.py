"""Fills tensors, sharded or not, from a source that can give any region of them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

Region = tuple[slice, ...]
# A parameter's name and a region of it -> the values, so that no rank reads beyond its shard.
WeightSource = Callable[[str, Region], Tensor]


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def fill(tensors: Mapping[str, Tensor], source: WeightSource) -> None:
    for name, tensor in tensors.items():
        shard, offsets = local_shard(tensor), [0] * tensor.ndim
        if isinstance(tensor, DTensor):
            offsets = tensor.__create_chunk_list__()[0].offsets
        if shard.numel():
            region = tuple(slice(at, at + n) for at, n in zip(offsets, shard.shape, strict=True))
            shard.copy_(source(name, region))
