"""Pinned buffers in the host's memory, and copies to and from them that overlap computing."""

import logging
import weakref
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

_ALIGNMENT_BYTES = 64


class Transfer:
    """Starts a copy on a side stream, behind all work that the current stream has been given.

    The tensor on the device belongs to the current stream, and is held until that stream has been
    made to wait for the copy. The allocator may then reuse it at once. `record_stream` would keep
    it until the device got there, which has no bound while the host runs ahead.

    Between two tensors of the host it is a plain copy.
    """

    def __init__(self, target: Tensor, source: Tensor) -> None:
        self._tensors: tuple[Tensor, ...] = ()
        self._join = None
        if not (target.is_cuda or source.is_cuda):
            target.copy_(source)
            return
        device = target.device if target.is_cuda else source.device
        current = torch.cuda.current_stream(device)
        side = _side_stream(device, to_host=source.is_cuda)
        side.wait_stream(current)
        with torch.cuda.stream(side):
            target.copy_(source, non_blocking=True)
        self._tensors = (target, source)
        # It also runs if the transfer is dropped, before the tensors are freed.
        self._join = weakref.finalize(self, current.wait_event, side.record_event())
        self._join.atexit = False

    def wait(self) -> None:
        """Later work on the device sees the copy complete. The host does not wait."""
        if self._join is not None:
            self._join()
        self._tensors = ()


@cache
def _side_stream(device: torch.device, to_host: bool) -> torch.cuda.Stream:
    """One for each direction, since the bus carries both at once."""
    return torch.cuda.Stream(device)


def host_buffer(size: int, device: torch.device) -> Tensor:
    """So many bytes to copy to and from `device`. For a GPU they are pinned, if the host agrees."""
    if device.type == "cuda":
        try:
            return torch.empty(size, dtype=torch.uint8, pin_memory=True)
        except RuntimeError:
            _warn_of_pageable_memory()
    return torch.empty(size, dtype=torch.uint8)


@cache
def _warn_of_pageable_memory() -> None:
    logger.warning(
        "The host refuses to pin more memory. Offloading and saving go on through pageable memory, "
        "which is slower and makes training wait. Give the job more memory, or raise `ulimit -l`."
    )


def host_buffers(sizes: Sequence[int], device: torch.device) -> list[Tensor]:
    """The same for buffers that live equally long.

    torch rounds each pinned allocation up to a power of two, which can nearly double it. So these
    are cut from a few slabs whose sizes are powers of two already.
    """
    if device.type != "cuda":
        return [host_buffer(size, device) for size in sizes]
    buffers: dict[int, Tensor] = {}
    for slab_size, offsets in pack_into_slabs(sizes):
        slab = host_buffer(slab_size, device)
        buffers |= {index: slab[at : at + sizes[index]] for index, at in offsets.items()}
    return [buffers[index] for index in range(len(sizes))]


def pack_into_slabs(sizes: Sequence[int]) -> list[tuple[int, dict[int, int]]]:
    """Each slab's size, and the offsets of its buffers by their index in `sizes`."""
    room = [size + -size % _ALIGNMENT_BYTES for size in sizes]
    waiting = sorted(range(len(sizes)), key=lambda index: -room[index])
    slabs = []
    while waiting:
        # As large as the rest can fill, and large enough for the largest of them.
        total, largest = sum(room[index] for index in waiting), room[waiting[0]]
        slab_size = 1 << max(total.bit_length() - 1, (largest - 1).bit_length())
        offsets, used = {}, 0
        for index in waiting:
            if used + room[index] <= slab_size:
                offsets[index] = used
                used += room[index]
        slabs.append((slab_size, offsets))
        waiting = [index for index in waiting if index not in offsets]
    return slabs
