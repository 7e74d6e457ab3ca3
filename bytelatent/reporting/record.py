"""All that a report shows of one run, read once."""

import json
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from bytelatent.core.files import Row, figure_name, read_json, read_rows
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

    @cached_property
    def keys(self) -> dict[str, Any]:
        """The config, by dotted key."""
        return dict(_dotted(self.folder.read_config()))

    def shown(self, key: str) -> str:
        """A launcher's variables may hold secrets, and pages get passed on."""
        if key.startswith("launcher.env.") and key in self.keys:
            return "(hidden)"
        value = self.keys.get(key)
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    @cached_property
    def environment(self) -> Row:
        return read_json(self.folder.environment) if self.folder.environment.exists() else {}

    @cached_property
    def metrics(self) -> list[Row]:
        return read_rows(self.folder.metrics)

    @cached_property
    def evals(self) -> dict[str, list[Row]]:
        """By the figure's name, in order of step."""
        by_name: dict[str, list[Row]] = {}
        for row in sorted(read_rows(self.folder.evals), key=lambda row: row["step"]):
            by_name.setdefault(figure_name(row), []).append(row)
        return by_name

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


def _dotted(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict) and value:
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
