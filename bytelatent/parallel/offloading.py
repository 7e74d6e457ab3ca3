"""Keeps in the host's memory what a block saves for its backward pass.

A block's tensors leave the device while the next block computes, and return during that block's
backward pass. So the device holds those of two blocks at most.
"""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor, nn

from bytelatent.core.shards import local_shard
from bytelatent.parallel.memory import Forward
from bytelatent.system.host_memory import Transfer, host_buffer


def offloaded(forward: Forward) -> Forward:
    def offloaded_forward(block: nn.Module, *inputs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(block, *inputs)
        call = _OFFLOADER.begin_forward(block)

        def pack(x: Tensor) -> Callable[[], Tensor]:
            x = x.detach()
            if not _is_activation(x, block):
                return lambda: x
            storage, dtype = call.offload(x), x.dtype
            view = (x.storage_offset(), x.shape, x.stride())
            return _unpacker(call, storage, dtype, view)

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
            output = forward(block, *inputs)
        _OFFLOADER.end_forward(call)
        return output

    return offloaded_forward


def _is_activation(x: Tensor, block: nn.Module) -> bool:
    # Asked each time, since FSDP gathers split experts only when the block reaches them.
    weights = (_address(local_shard(each.detach())) for each in block.parameters())
    return type(x) is Tensor and x.is_floating_point() and _address(x) not in weights


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _unpacker(
    call: "_BlockCall", storage: "_Storage", dtype: torch.dtype, view: Any
) -> Callable[[], Tensor]:
    def unpack() -> Tensor:
        _OFFLOADER.begin_backward(call)
        raw = storage.on_device()
        return raw.new_empty(0, dtype=dtype).set_(raw.untyped_storage(), *view)

    return unpack


class _Storage:
    """Whole storages move, so views share one copy and keep the strides that kernels expect.

    Only the autograd graph holds one strongly, so it goes as soon as the backward pass is past it.
    """

    def __init__(self, x: Tensor) -> None:
        raw = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())
        self.device, self._host = x.device, host_buffer(len(raw), x.device)
        self._raw: Tensor | None = raw
        self._transfer = Transfer(self._host, raw)

    def release(self) -> None:
        """Frees its memory on the device."""
        self._transfer.wait()
        self._raw = None

    def prefetch(self) -> Tensor:
        if self._raw is None:
            self._raw = torch.empty_like(self._host, device=self.device, pin_memory=False)
            self._transfer = Transfer(self._raw, self._host)
        return self._raw

    def on_device(self) -> Tensor:
        raw = self.prefetch()
        self._transfer.wait()
        return raw


class _BlockCall:
    """What one block has saved in one forward pass."""

    def __init__(self, previous: "_BlockCall | None") -> None:
        self.previous = previous
        """The call before it in the same pass, whose backward pass follows its own."""
        self.storages: WeakValueDictionary[int, _Storage] = WeakValueDictionary()
        self.has_begun_backward = False

    def offload(self, x: Tensor) -> _Storage:
        # Until the block ends, a storage stays on the device, so no other can have its address.
        storage = self.storages.get(_address(x))
        if storage is None:
            storage = self.storages[_address(x)] = _Storage(x)
        return storage


class _Offloader:
    """Decides whose tensors are on the device, from the order in which blocks run."""

    def __init__(self) -> None:
        self._blocks_in_pass: WeakSet[nn.Module] = WeakSet()
        self._last_forward: _BlockCall | None = None
        self._current_backward: _BlockCall | None = None
        self._resident: list[_BlockCall] = []

    def begin_forward(self, block: nn.Module) -> _BlockCall:
        if block in self._blocks_in_pass:  # as in a pipeline's next microbatch
            self._end_pass()
        self._blocks_in_pass.add(block)
        self._last_forward = _BlockCall(previous=self._last_forward)
        self._current_backward = None
        return self._last_forward

    def end_forward(self, call: _BlockCall) -> None:
        self._keep_only([call])
        for storage in call.storages.values():
            if storage.device.type == "cpu":  # Its copy is complete already.
                storage.release()

    def begin_backward(self, call: _BlockCall) -> None:
        if call is self._current_backward:
            return
        self._current_backward = call
        self._end_pass()
        if call.has_begun_backward:
            # A zero-bubble schedule is back for the weights' gradients. It needs only some of the
            # tensors, in an order of its own, so each is fetched when it is asked for.
            self._keep_only([call])
            return
        call.has_begun_backward = True
        needed = [call] if call.previous is None else [call, call.previous]
        self._keep_only(needed)
        for each in needed:
            for storage in reversed(list(each.storages.values())):
                storage.prefetch()

    def _end_pass(self) -> None:
        self._blocks_in_pass.clear()
        self._last_forward = None

    def _keep_only(self, calls: Iterable[_BlockCall]) -> None:
        before, self._resident = self._resident, list(calls)
        for call in before:
            if call not in self._resident:
                for storage in call.storages.values():
                    storage.release()


# A process has one device, and all of its models' blocks take turns on it.
_OFFLOADER = _Offloader()
