"""LU-LoRA: adapters that learn from their own inputs and outputs, without backpropagation."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from bytelatent.core.shards import fill, whole


class LocalRule:
    """Once in each update, from means over all of its tokens."""

    def __init__(self, adapters: list[nn.Module], rate: float, second_ratio: float) -> None:
        """Each of `adapters` has the matrices `a` and `b`, and adds to its `sums`."""
        self._rates = rate, rate * second_ratio
        self._states = []
        for adapter in adapters:
            a, b = adapter.get_parameter("a"), adapter.get_parameter("b")
            sizes = [1, a.shape[1], len(a), len(a), len(b), len(b)]
            adapter.sums = sums = torch.zeros(sum(sizes), device=a.device)
            self._states.append((a, b, sums, sizes))

    def forget(self) -> None:
        for _, _, sums, _ in self._states:
            sums.zero_()

    def update(self, is_refused: Tensor) -> dict[str, Tensor]:
        for a, b, sums, sizes in self._states:
            for group in a.device_mesh.get_all_groups() if isinstance(a, DTensor) else ():
                dist.all_reduce(sums, group=group)
            _, x, low, low_square, high, high_square = (sums / sums[0]).split(sizes)
            _step(a, x, low, low_square, self._rates[0], is_refused)
            _step(b, low, high, high_square, self._rates[1], is_refused)
        return {}


def _step(
    weight: Tensor, x: Tensor, y: Tensor, y_square: Tensor, rate: float, is_refused: Tensor
) -> None:
    """Oja's rule with the opposite sign, and with each column of the change of unit length."""
    old = whole(weight)
    change = F.normalize(y[:, None] * x - y_square[:, None] * old, dim=0)
    new = torch.where(is_refused.bool(), old, old - rate * change)
    fill({"": weight}, lambda _, region: new[region])
