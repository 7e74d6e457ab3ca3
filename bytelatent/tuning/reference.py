"""Gives each batch its reference log-probabilities, in `extras["reference"]`."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from bytelatent.core.batch import Batch
from bytelatent.core.files import replacing
from bytelatent.core.protocols import BatchSource, Executor, Head
from bytelatent.core.transfers import to_device
from bytelatent.data.examples.loader import PlannedRows
from bytelatent.parallel.world import World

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


@dataclass(frozen=True)
class WithReference:
    source: BatchSource
    score: Scorer

    def next_update(self) -> list[Batch]:
        batches = self.source.next_update()
        scores = self.score(batches)
        return batches if scores is None else list(map(with_reference, batches, scores))

    def state(self) -> dict[str, Any]:
        return self.source.state()

    def statistics(self) -> dict[str, float]:
        return self.source.statistics()

    def close(self) -> None:
        self.source.close()


def cached_scorer(
    rows: PlannedRows, updates: int, build: Callable[[], Executor], path: Path, world: World
) -> Scorer:
    """Scores what the next updates need and the file lacks. Only then is a reference built."""
    plan, size = rows.cursor.plan, rows.collate.config.rows_per_update
    table = world.gather(np.load(path) if world.is_main and path.exists() else None)[0]
    if table is None:
        table = np.full(plan.cells + 1, np.nan, np.float32)
    missing, seen = [], set()
    for row in range(rows.cursor.rows, rows.cursor.rows + min(updates * size, 2 * len(plan))):
        if (keys := tuple(plan.keys_of(row))) not in seen:
            seen.add(keys)
            wanted = (each.extras["places"][each.is_scored] for each in plan.examples_of(row))
            missing += [row] if any(np.isnan(table[places]).any() for places in wanted) else []
    if missing:
        logger.info("Scoring %d row(s) with the reference. The scores are cached.", len(missing))
        _score_into(table, missing, rows, build(), world)
        gc.collect()  # Wrapped blocks refer to themselves, and would keep their weights until then.
        if world.is_main:
            with FileLock(path.with_suffix(".lock")), replacing(path) as file:
                np.save(file, np.fmin(table, np.load(path)) if path.exists() else table)
    scores = torch.from_numpy(table)
    return lambda batches: [scores[batch.select(batch.extras["places"])] for batch in batches]


def _score_into(
    table: Any, missing: list[int], rows: PlannedRows, reference: Executor, world: World
) -> None:
    size, plan = rows.collate.config.rows_per_update, rows.cursor.plan
    for start in range(0, len(missing), size):
        # All ranks need equally many, so the last lot is filled up from the first.
        numbers = range(start, start + size)[rows.rank :: rows.ranks]
        batches = rows.collate({n: plan.examples_of(missing[n % len(missing)]) for n in numbers})
        places = torch.cat([batch.select(batch.extras["places"]) for batch in batches])
        found = (places.numpy(), torch.cat(reference.score(batches, log_probs)).numpy())
        for where, values in world.gather_over_data(found):
            table[where] = np.where(np.isnan(table[where]), values, table[where])
        if (start // size + 1) % 50 == 0:
            logger.info("  %d%% done", 100 * start / len(missing))
