"""Runs that differ only in their seed, and how two such groups differ from each other."""

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bytelatent.reporting.record import Record

# A seed's run has its own value for each of these.
OF_ONE_RUN = ("name", "dump_dir", "seed")


class Estimate(NamedTuple):
    value: float
    error: float | None
    """The standard error. None where nothing measures it."""


@dataclass(frozen=True, eq=False)
class Group:
    name: str
    records: Sequence[Record]
    scored: Sequence[Record]
    """Those among them that count toward its figure."""
    metric: str

    @property
    def by_seed(self) -> dict[object, float]:
        return {record.keys.get("seed"): record.figures[self.metric] for record in self.scored}

    @property
    def figure(self) -> Estimate | None:
        """The error is that over the seeds, or for one run, a task's own over its questions."""
        if len(self.scored) != 1:
            return _mean_of(list(self.by_seed.values())) if self.scored else None
        [record] = self.scored
        newest = record.evals.get(self.metric, [{}])[-1]
        return Estimate(record.figures[self.metric], newest.get("stderr"))

    def minus(self, baseline: "Group") -> Estimate | None:
        """Runs of one seed read the same batches, so they are paired where both have the same."""
        ours, theirs = self.figure, baseline.figure
        if ours is None or theirs is None:
            return None
        seeds, baseline_seeds = self.by_seed, baseline.by_seed
        if len(seeds) > 1 and seeds.keys() == baseline_seeds.keys():
            return _mean_of([seeds[seed] - baseline_seeds[seed] for seed in seeds])
        if ours.error is None or theirs.error is None:
            return Estimate(ours.value - theirs.value, None)
        return Estimate(ours.value - theirs.value, math.hypot(ours.error, theirs.error))


def by_config(records: Sequence[Record]) -> list[list[Record]]:
    """A second run of one seed says nothing of the spread, so it stands apart."""
    groups: dict[object, list[Record]] = {}
    for record in records:
        config = repr(sorted((k, repr(v)) for k, v in record.keys.items() if k not in OF_ONE_RUN))
        seeds = [other.keys.get("seed") for other in groups.get(config, ())]
        stands_apart = not record.keys or record.keys.get("seed") in seeds
        groups.setdefault(record.folder if stands_apart else config, []).append(record)
    return list(groups.values())


def name_of(records: Sequence[Record]) -> str:
    """In a sweep, the swept values without the seed. Otherwise the first run's name."""
    first = records[0].name
    if len(records) == 1:
        return first
    return re.sub(r",seed=-?\d+|\bseed=-?\d+,?", "", first).rstrip("/") or "all seeds"


def _mean_of(values: Sequence[float]) -> Estimate:
    return Estimate(statistics.fmean(values), statistics.stdev(values) / math.sqrt(len(values)))
