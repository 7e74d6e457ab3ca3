"""Patches documents ahead of time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bytelatent.data.sources import PATCH_END

if TYPE_CHECKING:
    from bytelatent.models.blt.patcher import Patcher


@dataclass(frozen=True)
class Marker:
    patcher: "Patcher"

    @cached_property
    def description(self) -> dict[str, Any]:
        return self.patcher.describe()

    def threshold_for(self, documents: Sequence[list[int]]) -> float | None:
        return self.patcher.calibrated(list(map(self.patcher.of_text, documents))).config.threshold

    def with_threshold(self, threshold: float) -> "Marker":
        config = self.patcher.config.model_copy(update={"threshold": threshold})
        return Marker(replace(self.patcher, config=config))

    def __call__(self, tokens: list[int]) -> list[int]:
        ends = self.patcher.ends(self.patcher.of_text(tokens)).numpy()
        return (np.array(tokens) + PATCH_END * ends).tolist()
