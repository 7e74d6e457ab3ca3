"""All that a report shows of one run, read once."""

import json
import statistics
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from bytelatent.core.display import figure_name
from bytelatent.core.files import Row, read_json, read_rows
from bytelatent.core.nested import leaves
from bytelatent.core.run_folder import RunFolder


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
    evals: dict[str, list[Row]] = field(default_factory=dict)
    """By the figure's name, in order of step."""

    @classmethod
    def of(cls, name: str, folder: RunFolder, jobs: list[JobState]) -> "Record":
        evals: dict[str, list[Row]] = {}
        for row in sorted(read_rows(folder.evals), key=lambda row: row["step"]):
            evals.setdefault(figure_name(row), []).append(row)
        environment = read_json(folder.environment) if folder.environment.exists() else {}
        keys = leaves(folder.read_config())
        return cls(name, folder, jobs, keys, environment, read_rows(folder.metrics), evals)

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
        tail = self.metrics[-max(1, len(self.metrics) // 10) :]
        values = {key: [row.get(key) for row in tail] for key in self.last}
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
