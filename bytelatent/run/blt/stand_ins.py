"""A BLT on the emulated GPU, where a row would otherwise be a single patch."""

from contextlib import AbstractContextManager
from unittest.mock import patch

import torch
from torch import Tensor

from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import STAND_INS
from bytelatent.emulation.values import overwrite
from bytelatent.models.blt import model as blt_model
from bytelatent.models.blt.config import PatcherConfig
from bytelatent.models.blt.patching import Sample, patch_ends
from bytelatent.run.stand_in import StandIn


@STAND_INS.register("blt")
class MeanPatches(StandIn):
    def changes(self, config: RunConfig) -> dict[str, object]:
        assert config.model.blt is not None
        patcher = config.model.blt.patcher
        changes: dict[str, object] = {"patching.entropy_model": None}
        if patcher.needs_entropies:
            changes["model.blt.patcher.threshold"] = patcher.threshold or 1.0
        return changes

    def typical_values(self) -> AbstractContextManager[object]:
        return patch.object(blt_model, "patch_ends", _evenly_spaced_ends)


def _evenly_spaced_ends(config: PatcherConfig, sample: Sample) -> Tensor:
    ends = patch_ends(config, sample)
    patches_so_far = torch.arange(ends.shape[1] + 1) // config.patch_size
    overwrite(ends, patches_so_far.diff() > 0)
    return ends
