"""metrics.jsonl, and progress for people."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

from bytelatent.system.files import Row, append_rows
from bytelatent.system.long_tables import end_of_step
from bytelatent.system.progress import bar_for
from bytelatent.train.config import LoggingConfig
from bytelatent.train.loop import Callback, Loop

logger = logging.getLogger(__name__)


class Alarm(NamedTuple):
    """A metric earns this warning once, when it first passes the level."""

    level: float
    warning: str


class MetricsLog(Callback):
    """For rank 0. A terminal gets a bar in place of the lines, which still reach the log file."""

    def __init__(
        self,
        config: LoggingConfig,
        path: Path,
        console: Console,
        watched: Sequence[str],
        alarms: Mapping[str, Alarm],
    ) -> None:
        self._config, self._path = config, path
        self._watched, self._alarms = watched, dict(alarms)
        self._bar, self._summary = bar_for(console), "first step"
        self._first: tuple[float, int] | None = None  # time and step, once compiling is over
        self._written: Row = {}

    def before_step(self, loop: Loop) -> None:
        self._bar.show(loop.step, loop.steps, self._summary)

    def after_step(self, loop: Loop) -> None:
        if self._config.is_due(loop.step) or loop.is_over:
            row = loop.metrics()
            self._write(row)
            self._summary = self._summarise(row, loop.steps)
            logger.info(
                "step %d/%d  %s  grad_norm %.3f  lr %.2e",
                *(loop.step, loop.steps, self._summary, row["grad_norm"], row["lr"]),
                extra={"is_progress": True},
            )
            for name, alarm in list(self._alarms.items()):
                if row.get(name, 0) > alarm.level:
                    logger.warning("%s", alarm.warning)
                    del self._alarms[name]
        self._bar.show(loop.step, loop.steps, self._summary)
        if loop.is_over:
            self.close()

    def complete_row(self, loop: Loop) -> None:
        """Writes the step's row again if a later callback has logged more."""
        if self._written.get("step") == loop.step and loop.metrics().keys() != self._written.keys():
            os.truncate(self._path, end_of_step(self._path, loop.step - 1))
            self._write(loop.metrics())

    def _write(self, row: Row) -> None:
        append_rows(self._path, [row])
        self._written = row

    def _summarise(self, row: Row, steps: int) -> str:
        summary = "loss {loss:.4f}  {tokens_per_second:,.0f} tokens/s  MFU {mfu:.1%}".format(**row)
        summary += "".join(f"  {name} {row[name]:.3f}" for name in self._watched if name in row)
        if self._first is None or row["step"] <= self._first[1]:  # as after a rollback
            self._first = time.monotonic(), row["step"]
            return summary
        pace = (time.monotonic() - self._first[0]) / (row["step"] - self._first[1])
        return f"{summary}  {timedelta(seconds=round(pace * (steps - row['step'])))} left"

    def close(self) -> None:
        self._bar.close()


class CompleteRow(Callback):
    """Follows the callbacks that run after the `MetricsLog`."""

    def __init__(self, log: MetricsLog) -> None:
        self._log = log

    def after_step(self, loop: Loop) -> None:
        self._log.complete_row(loop)
