"""All that a report shows of one run, read once."""

import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from bytelatent.core.nested import leaves
from bytelatent.system.display import figure_name
from bytelatent.system.files import Row, read_json
from bytelatent.system.long_tables import count_lines, evenly_spaced_rows, last_rows, rows_from
from bytelatent.system.run_folder import RunFolder

MOST_ROWS = 12_000  # Each point of a chart is then the mean of 40.
_VALIDATION = re.compile(r"(?P<kind>(average/)?validation)/(?P<source>.+)", re.DOTALL)


class JobState(NamedTuple):
    job: str
    state: str
    detail: str = ""


@dataclass(frozen=True)
class Record:
    name: str
    folder: RunFolder
    jobs: list[JobState]
    """Training's comes first."""
    keys: dict[str, Any] = field(default_factory=dict)
    """The config, by dotted key."""
    environment: Row = field(default_factory=dict)
    metrics: list[Row] = field(default_factory=list)
    """Of a long run, an even sample that ends with the last row."""
    evals: dict[str, list[Row]] = field(default_factory=dict)
    """By the figure's name, in order of step."""
    recent_means: dict[str, float] = field(default_factory=dict)
    """Each metric's, over the last tenth of all rows."""
    parent_metrics: list[Row] = field(default_factory=list)
    """Of a branch, the curve that led up to it."""
    compared_sources: frozenset[str] | None = None
    """Those over which validation's mean is taken. None is all of its own."""

    @classmethod
    def of(
        cls, name: str, folder: RunFolder, jobs: list[JobState], most_rows: int = MOST_ROWS
    ) -> "Record":
        evals: dict[str, list[Row]] = {}
        for row in sorted(rows_from(folder.evals), key=lambda row: row["step"]):
            evals.setdefault(figure_name(row), []).append(row)
        environment = read_json(folder.environment) if folder.environment.exists() else {}
        keys = leaves(folder.read_config())
        count = count_lines(folder.metrics)
        metrics = evenly_spaced_rows(folder.metrics, stride=math.ceil(count / most_rows) or 1)
        means = _means(last_rows(folder.metrics, max(1, count // 10)))
        of_parent = list(rows_from(folder.parent_metrics))
        return cls(name, folder, jobs, keys, environment, metrics, evals, means, of_parent)

    def shown(self, key: str) -> str:
        """A launcher's variables may hold secrets, and pages get passed on."""
        if key.startswith("launcher.env.") and key in self.keys:
            return "(hidden)"
        value = self.keys.get(key)
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    @property
    def state(self) -> str:
        return self.jobs[0].state

    @property
    def is_done(self) -> bool:
        return all(job.state == "finished" for job in self.jobs)

    @property
    def last(self) -> Row:
        return self.metrics[-1] if self.metrics else {}

    @property
    def parameters(self) -> int | None:
        return self.environment.get("parameters")

    @property
    def validation_sources(self) -> set[str]:
        tasks = (_VALIDATION.fullmatch(rows[-1]["task"]) for rows in self.evals.values())
        return {match["source"] for match in tasks if match}

    @cached_property
    def evaluation_curves(self) -> dict[str, list[Row]]:
        """`evals`, and validation's means over the sources, at the steps where it has all."""
        parts: dict[str, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for rows in self.evals.values():
            task = _VALIDATION.fullmatch(rows[-1]["task"])
            if task and task["source"] in (self.compared_sources or [task["source"]]):
                for row in rows:
                    parts[f"{task['kind']}/{row['metric']}"][row["step"]].append(row["value"])
        means = {}
        for name, by_step in parts.items():
            sources = len(by_step[max(by_step)])
            means[name] = [
                {"step": step, "value": None if None in values else statistics.fmean(values)}
                for step, values in sorted(by_step.items())
                if len(values) == sources
            ]
        return self.evals | means

    @cached_property
    def figures(self) -> dict[str, float]:
        """Where it stands: each evaluation's newest value, validation's mean over the sources, and
        each metric's mean over the last tenth of the rows."""
        current = [key for key, value in self.last.items() if isinstance(value, int | float)]
        values = {key: self.recent_means.get(key) for key in current}
        values |= {name: rows[-1]["value"] for name, rows in self.evaluation_curves.items()}
        values |= {key: self.last[key] for key in self.last.keys() & {"step", "tokens", "flops"}}
        return {name: float(x) for name, x in values.items() if isinstance(x, int | float)}


def with_common_sources(records: Sequence[Record]) -> list[Record]:
    """A mean over other sources is another figure, so runs are compared on those that all have."""
    owned = [sources for record in records if (sources := record.validation_sources)]
    common = frozenset(set.intersection(*owned)) if owned else None
    return [replace(record, compared_sources=common or None) for record in records]


def _means(rows: Iterable[Row]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    counts: dict[str, int] = defaultdict(int)
    for row in rows:
        for key, value in row.items():
            if isinstance(value, int | float):
                totals[key] += value
                counts[key] += 1
    return {key: total / counts[key] for key, total in totals.items()}
