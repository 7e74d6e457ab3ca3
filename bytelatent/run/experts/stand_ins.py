"""Experts on the emulated GPU, where every token would otherwise go to the first one."""

from contextlib import AbstractContextManager
from unittest.mock import patch

import torch
from torch import Tensor

from bytelatent.core.built_ins import STAND_INS
from bytelatent.emulation.values import overwrite
from bytelatent.models.moe.experts import Experts
from bytelatent.run.stand_in import StandIn


@STAND_INS.register("experts")
class EvenLoads(StandIn):
    def typical_values(self) -> AbstractContextManager[object]:
        compute_at_holders = Experts._compute_at_holders

        def compute_evenly(experts: Experts, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
            overwrite(ends, torch.arange(1, experts.count + 1) * len(rows) // experts.count)
            return compute_at_holders(experts, rows, weights, ends)

        return patch.object(Experts, "_compute_at_holders", compute_evenly)
