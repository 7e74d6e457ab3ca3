"""What the runs of a sweep or a notebook leave in their process."""

import gc
from weakref import WeakSet

import torch
from torch import nn

from bytelatent.parallel.device import forget_peak_memory

_FEW_PARAMETERS = 10**7  # whose memory is not worth the pause of a collection


class EarlierRuns:
    def __init__(self) -> None:
        self._exist = False
        self._modules_of_large_ones: WeakSet[nn.Module] = WeakSet()

    def add(self, model: nn.Module, parameters: int) -> None:
        self._exist = True
        if parameters > _FEW_PARAMETERS:
            self._modules_of_large_ones.update(model.modules())

    def clear_up(self, device: torch.device) -> None:
        """Their blocks lie in cycles, which no lack of memory breaks."""
        if self._modules_of_large_ones:
            gc.collect()
        if self._exist:
            forget_peak_memory(device)


EARLIER_RUNS = EarlierRuns()
