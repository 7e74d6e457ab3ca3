"""Gives each batch its reference log-probabilities, in `extras["reference"]`."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bytelatent.core.batch import Batch
from bytelatent.core.errors import UserError
from bytelatent.core.protocols import BatchSource, Executor, Head
from bytelatent.core.transfers import to_device
from bytelatent.data.examples.loader import PlannedRows
from bytelatent.data.examples.plan import Key, Plan
from bytelatent.parallel.world import World
from bytelatent.posttrain.annotated import AnnotatedSource
from bytelatent.system.files import replacing

logger = logging.getLogger(__name__)

# Batches -> for each, a value for every position that has weight. None on a pipeline's ranks
# that do not hold the head, and so need none.
Scorer = Callable[[Sequence[Batch]], list[Tensor] | None]


def log_probs(batch: Batch, head: Head, hidden: Tensor, temperature: float = 1.0) -> Tensor:
    return head.log_probs(batch.select(hidden), batch.select(batch.targets), temperature)


def with_reference(batch: Batch, scores: Tensor) -> Batch:
    """Scores that are on a GPU stay there, so the host does not wait for them."""
    is_scored = to_device(batch.loss_weights != 0, scores.device)
    spread = scores.new_zeros(is_scored.shape).masked_scatter(is_scored, scores)
    return replace(batch, extras=batch.extras | {"reference": spread})


def scored_by(score: Scorer, source: BatchSource) -> BatchSource:
    def annotate(batches: Sequence[Batch]) -> list[Batch]:
        scores = score(batches)
        return list(batches if scores is None else map(with_reference, batches, scores))

    return AnnotatedSource(source, annotate)


def cached_scorer(
    rows: PlannedRows, count: int, build: Callable[[], Executor], path: Path, world: World
) -> Scorer:
    """For the examples in the plan's first `count` rows. Without the file, it scores them all.

    A score's rounding depends on what shares its batch. So scoring always begins at row 0, and
    gives the same numbers wherever a run has resumed.
    """
    with world.together():
        table = _load(path, rows.cursor.plan.cells + 1) if world.is_main else None
    if (table := world.gather(table)[0]) is None:
        table = _score(_distinct_rows(rows.cursor.plan, count), rows, build(), world)
        gc.collect()  # Wrapped blocks refer to themselves, and would keep their weights until then.
        with world.together():
            if world.is_main:
                _save(path, table)
    scores = torch.from_numpy(table)
    return lambda batches: [scores[batch.select(batch.extras["places"])] for batch in batches]


def _load(path: Path, size: int) -> NDArray[np.float32] | None:
    """A file that is missing or cut short is made anew."""
    try:
        table = np.fromfile(path, np.float32)
    except OSError:
        return None
    return table if len(table) == size else None


def _save(path: Path, table: NDArray[np.float32]) -> None:
    try:
        with replacing(path) as file:
            file.write(table.data)
    except OSError as error:
        raise UserError(
            f"Cannot write the reference's scores into {path.parent}: {error.strerror}. "
            "Make room, or set BYTELATENT_CACHE to another folder."
        ) from None


def _distinct_rows(plan: Plan, count: int) -> list[int]:
    firsts: dict[tuple[Key, ...], int] = {}
    for row in range(count):
        firsts.setdefault(tuple(plan.keys_of(row)), row)
    return list(firsts.values())


def _score(
    wanted: list[int], rows: PlannedRows, reference: Executor, world: World
) -> NDArray[np.float32]:
    """A value for each of the plan's cells. An example that is in several rows keeps its first."""
    logger.info("Scoring %d row(s) with the reference. The scores are cached.", len(wanted))
    size, plan = rows.collate.config.rows_per_update, rows.cursor.plan
    table = np.full(plan.cells + 1, np.nan, np.float32)
    for start in range(0, len(wanted), size):
        # All ranks need equally many, so the last lot is filled up from the first.
        numbers = range(start, start + size)[rows.rank :: rows.ranks]
        batches = rows.collate({n: plan.examples_of(wanted[n % len(wanted)]) for n in numbers})
        places = torch.cat([batch.select(batch.extras["places"]) for batch in batches])
        found = (places.numpy(), torch.cat(reference.score(batches, log_probs)).numpy())
        for where, values in world.gather_over_data(found):
            table[where] = np.where(np.isnan(table[where]), values, table[where])
        if (start // size + 1) % 50 == 0:
            logger.info("  %d%% done", 100 * start / len(wanted))
    return table
