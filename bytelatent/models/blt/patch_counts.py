"""A BLT's patches, for the log."""

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from bytelatent.parallel.world import World


class PatchCounts:
    def __init__(self, world: "World") -> None:
        self._world, self._counts = world, torch.zeros(3, dtype=torch.int64, device=world.device)

    def forget(self) -> None:
        self._counts.zero_()

    def observe(self, counts: Tensor) -> None:
        self._counts += counts

    def update(self, is_refused: Tensor) -> dict[str, Tensor]:
        if self._world.size > 1:
            dist.all_reduce(self._counts)
        size, patches, without_room = self._counts
        return {"patches/size": size / patches, "patches/overflow": without_room / size}
