"""Groups requests of like length, so that little of a batch is padding."""

import logging
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 30


class Progress:
    """Logs how much of some work is done, if that work is slow."""

    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0
        self._began = self._reported = time.monotonic()

    def add(self, amount: int) -> None:
        self._done += amount
        now = time.monotonic()
        if 0 < self._done < self._total and now > self._reported + _SECONDS_BETWEEN_REPORTS:
            share, self._reported = self._done / self._total, now
            left = timedelta(seconds=round((now - self._began) * (1 / share - 1)))
            logger.info("  %d%% done, %s left", 100 * share, left)


def batches_by_length(
    lengths: Sequence[int], max_tokens: int, reports_progress: bool = True
) -> Iterator[list[int]]:
    """Indices, longest first, such that rows x longest <= max_tokens. A longer one goes alone."""
    order, progress, start = _longest_first(lengths), Progress(sum(lengths)), 0
    while start < len(order):
        batch = order[start : start + max(1, max_tokens // lengths[order[start]])]
        yield batch
        start += len(batch)
        if reports_progress:
            progress.add(sum(lengths[index] for index in batch))


def classes_by_length(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Indices of rows that are to share one cache, all of whose places suit the longest.

    Unless all fit at once, those that are under half as long get a cache with more places.
    """
    order = _longest_first(lengths)
    while order:
        longest = lengths[order[0]]
        count = len(order)
        if count * longest > max_tokens:
            count = sum(2 * lengths[index] >= longest for index in order)
        yield order[:count]
        order = order[count:]


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])
