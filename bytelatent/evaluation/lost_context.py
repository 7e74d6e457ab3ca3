"""Tells how many of a task's requests did not fit the model's window."""

import logging
from collections import defaultdict
from collections.abc import Iterable

logger = logging.getLogger(__name__)


def warn_of_lost_context(
    losses: Iterable[tuple[str | None, int]], window: int, remedy: str
) -> None:
    """`losses` has each request's task, and the tokens that it lost from its start."""
    by_task = defaultdict(list)
    for task, lost in losses:
        by_task[task].append(lost)
    for task, counts in by_task.items():
        if cut := [count for count in counts if count]:
            logger.warning(
                "%s: %s of %s request(s) lost the start of their context, up to %s token(s), to "
                "fit the model's window of %s. %s",
                task,
                *(f"{number:,}" for number in (len(cut), len(counts), max(cut), window)),
                remedy,
            )
