"""Groups requests of like length, so that little of a batch is padding."""

import logging
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 30


def batches_by_length(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Indices, longest first, such that rows x longest <= max_tokens. A longer one goes alone.

    A caller that is slow to work through them gets its progress logged.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start, began = 0, time.monotonic()
    reported = began
    while start < len(order):
        if (now := time.monotonic()) > reported + _SECONDS_BETWEEN_REPORTS:
            share, reported = sum(lengths[index] for index in order[:start]) / sum(lengths), now
            left = timedelta(seconds=round((now - began) * (1 / share - 1)))
            logger.info("  %d%% done, %s left", 100 * share, left)
        rows = max(1, max_tokens // lengths[order[start]])
        yield order[start : start + rows]
        start += rows
