"""All that a report shows of one run, read once."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from bytelatent.core.nested import leaves
from bytelatent.system.display import figure_name
from bytelatent.system.files import Row, read_json
from bytelatent.system.long_tables import count_lines, evenly_spaced_rows, last_rows, rows_from
from bytelatent.system.run_folder import RunFolder

_MOST_ROWS = 12_000  # Each point of a chart is then the mean of 40.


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

    @classmethod
    def of(cls, name: str, folder: RunFolder, jobs: list[JobState]) -> "Record":
        evals: dict[str, list[Row]] = {}
        for row in sorted(rows_from(folder.evals), key=lambda row: row["step"]):
            evals.setdefault(figure_name(row), []).append(row)
        environment = read_json(folder.environment) if folder.environment.exists() else {}
        keys = leaves(folder.read_config())
        count = count_lines(folder.metrics)
        metrics = evenly_spaced_rows(folder.metrics, stride=math.ceil(count / _MOST_ROWS) or 1)
        means = _means(last_rows(folder.metrics, max(1, count // 10)))
        return cls(name, folder, jobs, keys, environment, metrics, evals, means)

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
    def last(self) -> Row:
        return self.metrics[-1] if self.metrics else {}

    @property
    def parameters(self) -> int | None:
        return self.environment.get("parameters")

    @cached_property
    def figures(self) -> dict[str, float]:
        """Where it stands: each evaluation's newest value, validation's mean over the sources, and
        each metric's mean over the last tenth of the rows."""
        current = [key for key, value in self.last.items() if isinstance(value, int | float)]
        values = {key: [self.recent_means.get(key)] for key in current}
        for name, rows in self.evals.items():
            values[name] = [rows[-1]["value"]]
            if rows[-1]["task"].startswith("validation/"):
                values.setdefault(f"validation/{rows[-1]['metric']}", []).extend(values[name])
        values |= {key: [self.last[key]] for key in self.last.keys() & {"step", "tokens", "flops"}}
        return {
            name: statistics.fmean(x for x in each if x is not None)
            for name, each in values.items()
            if isinstance(each[-1], int | float)
        }


def _means(rows: Iterable[Row]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    counts: dict[str, int] = defaultdict(int)
    for row in rows:
        for key, value in row.items():
            if isinstance(value, int | float):
                totals[key] += value
                counts[key] += 1
    return {key: total / counts[key] for key, total in totals.items()}
