"""Copies between the host and a GPU that do not make the host wait.

A plain copy waits until the GPU has done all that is queued, and the GPU then idles while the host
queues more. A copy from or to pinned memory only joins the queue.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# A tensor on a GPU -> the one on the host that it was copied from.
_originals = WeakIdKeyDictionary()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def to_device_keeping_original(tensor: Tensor, device: torch.device) -> Tensor:
    """For values that never change, and that the host may need again from `on_host`."""
    copy = to_device(tensor, device)
    if tensor.is_cpu and not copy.is_cpu:
        _originals[copy] = tensor
    return copy


def on_host(tensor: Tensor) -> Tensor:
    """Waits for the device, unless the tensor came from `to_device_keeping_original`."""
    original = _originals.get(tensor)
    return tensor.cpu() if original is None else original


class Download:
    """A copy to the host that starts now. Reading it waits for no work that is queued later."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._arrival = tensor, None
        if tensor.is_cuda:
            self._copy = tensor.to("cpu", non_blocking=True)  # torch pins the new tensor
            self._arrival = torch.cuda.current_stream(tensor.device).record_event()

    def result(self) -> Tensor:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy
