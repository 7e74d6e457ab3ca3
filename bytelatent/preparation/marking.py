"""The seam through which a preparation marks some bytes of each document."""

from collections.abc import Sequence
from typing import Any, Protocol


class Marker(Protocol):
    @property
    def description(self) -> dict[str, Any]:
        """Equal for markers that mark alike. A source's summary keeps it."""

    @property
    def needs_threshold(self) -> bool: ...

    def threshold_for(self, documents: Sequence[list[int]]) -> float | None: ...

    def with_threshold(self, threshold: float) -> "Marker": ...

    def __call__(self, tokens: list[int]) -> list[int]:
        """With `data.sources.MARK` added to some."""
