"""Patches documents ahead of time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bytelatent.data.sources import MARK
from bytelatent.preparation.config import PreparationConfig
from bytelatent.run.blt.entropy_models import locate_entropy_model

if TYPE_CHECKING:
    from bytelatent.models.blt.patcher import Patcher


@dataclass(frozen=True)
class PatchMarker:
    """A `Marker` of each patch's last byte."""

    patcher: "Patcher"

    @cached_property
    def description(self) -> dict[str, Any]:
        return self.patcher.describe()

    @property
    def needs_threshold(self) -> bool:
        return self.patcher.config.needs_entropies and self.patcher.config.threshold is None

    def threshold_for(self, documents: Sequence[list[int]]) -> float | None:
        return self.patcher.calibrated(list(map(self.patcher.of_text, documents))).config.threshold

    def with_threshold(self, threshold: float) -> "PatchMarker":
        config = self.patcher.config.model_copy(update={"threshold": threshold})
        return PatchMarker(replace(self.patcher, config=config))

    def __call__(self, tokens: list[int]) -> list[int]:
        ends = self.patcher.ends(self.patcher.of_text(tokens)).numpy()
        return (np.array(tokens) + MARK * ends).tolist()


def check_entropy_model(config: PreparationConfig) -> None:
    if config.entropy_model:
        locate_entropy_model(config.entropy_model)


def marker_for(config: PreparationConfig) -> PatchMarker | None:
    if config.patcher is None:
        return None
    from bytelatent.run.blt.patching import load_patcher  # It imports torch.

    entropy = locate_entropy_model(config.entropy_model) if config.entropy_model else None
    return PatchMarker(load_patcher(config.patcher, entropy))
