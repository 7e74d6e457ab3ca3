"""Copies a checkpoint's tensors to the host, where they are written while training goes on."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bytelatent.core.shards import local_shard, with_local_shard
from bytelatent.system.host_memory import host_buffers


class Staging:
    """A GPU's tensors go to pinned buffers, which are made for the first save and then reused."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    @torch.no_grad()
    def copy(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Waits for the device once. The next call overwrites what this one returns."""
        shards = {name: local_shard(tensor).detach() for name, tensor in tensors.items()}
        on_gpu = {name: shard for name, shard in shards.items() if shard.is_cuda}
        if _layout(on_gpu) != _layout(self._buffers):
            self.release()
            self._buffers = _buffers_like(on_gpu)
        for name, shard in on_gpu.items():
            self._buffers[name].copy_(shard, non_blocking=True)
        # The host copies its own tensors, such as offloaded moments, while those are on their way.
        copies = {
            name: self._buffers[name] if shard.is_cuda else shard.clone()
            for name, shard in shards.items()
        }
        if on_gpu:
            torch.cuda.current_stream().synchronize()
        return {name: with_local_shard(tensors[name], copy) for name, copy in copies.items()}

    def release(self) -> None:
        """Gives the pinned memory back to the host. torch would keep it for its own use."""
        if self._buffers:
            self._buffers = {}
            torch._C._host_emptyCache()


def _layout(tensors: Mapping[str, Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def _buffers_like(shards: Mapping[str, Tensor]) -> dict[str, Tensor]:
    raw = host_buffers([shard.nbytes for shard in shards.values()], torch.device("cuda"))
    buffers = {}
    for (name, shard), piece in zip(shards.items(), raw, strict=True):
        # torch's writer would clone a tensor that is smaller than its storage, so each gets a
        # storage of its own over the shared memory.
        start = int(piece.storage_offset())
        storage = piece.untyped_storage()[start : start + shard.nbytes]
        buffers[name] = torch.empty(0, dtype=shard.dtype).set_(storage).view(shard.shape)
    return buffers
