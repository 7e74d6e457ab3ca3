"""A batch source that has another model read each of its batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from bytelatent.core.batch import Batch
from bytelatent.core.protocols import BatchSource


@dataclass
class AnnotatedSource:
    source: BatchSource
    annotate: Callable[[Sequence[Batch]], list[Batch]]
    """Collective. Adds a reference's scores, or a teacher's predictions."""
    _waiting: Sequence[Batch] = ()

    @property
    def holds_batches(self) -> bool:
        """An interrupted pass of the other model leaves its batches for the next try."""
        return bool(self._waiting)

    def next_update(self) -> list[Batch]:
        self._waiting = self._waiting or self.source.next_update()
        batches = self.annotate(self._waiting)
        self._waiting = ()
        return batches

    def state(self) -> dict[str, Any]:
        return self.source.state()

    def statistics(self) -> dict[str, float]:
        return self.source.statistics()

    def close(self) -> None:
        self.source.close()
