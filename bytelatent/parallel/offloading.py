"""Keeps in the host's memory what a block saves for its backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bytelatent.core.shards import local_shard
from bytelatent.parallel.memory import Forward


def offloaded(forward: Forward) -> Forward:
    """Whole storages move, so views share one copy and keep the strides that kernels expect."""

    def offloaded_forward(block: nn.Module, *inputs: Any) -> Any:
        # The original is held too, or a later tensor could be given its address.
        copies: dict[int, tuple[Tensor, Tensor]] = {}

        def to_host(x: Tensor) -> Callable[[], Tensor]:
            x = x.detach()
            # Asked each time, since FSDP gathers split experts only when the block reaches them.
            weights = (_address(local_shard(each.detach())) for each in block.parameters())
            if type(x) is not Tensor or not x.is_floating_point() or _address(x) in weights:
                return lambda: x
            if _address(x) not in copies:
                raw = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())
                host = torch.empty(len(raw), dtype=torch.uint8, pin_memory=x.is_cuda)
                copies[_address(x)] = raw, host.copy_(raw, non_blocking=True)
            view = (x.shape, x.stride(), x.storage_offset())
            return partial(_to_device, copies[_address(x)][1], x.device, x.dtype, view)

        try:
            with torch.autograd.graph.saved_tensors_hooks(to_host, lambda fetch: fetch()):
                return forward(block, *inputs)
        finally:
            copies.clear()

    return offloaded_forward


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _to_device(host: Tensor, device: torch.device, dtype: torch.dtype, view: Any) -> Tensor:
    return host.to(device, non_blocking=True, copy=True).view(dtype).as_strided(*view)
