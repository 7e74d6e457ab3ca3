"""metrics.jsonl, and progress for people."""

import logging
import time
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from bytelatent.core.files import Row, append_rows
from bytelatent.train.config import LoggingConfig
from bytelatent.train.loop import Callback, Loop

logger = logging.getLogger(__name__)

_WATCHED = ("reward", "accuracy", "margin", "kl", "experts/max_load", "patches/size")
# A metric -> the level above which it earns one warning.
_ALARMS = {
    "patches/overflow": (
        0.01,
        "Over 1% of the bytes found no room for their patch. Raise patching.max_patches.",
    )
}


class MetricsLog(Callback):
    """For rank 0. A terminal gets a bar in place of the lines, which still reach the log file."""

    def __init__(self, config: LoggingConfig, path: Path, console: Console) -> None:
        self._freq, self._path = config.freq, path
        self._alarms = dict(_ALARMS)
        self._first: tuple[float, int] | None = None  # time and step, once compiling is over
        self._bar = Progress(
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            console=console,
            refresh_per_second=2,
            disable=not (console.is_terminal or console.is_jupyter),
        )
        self._task = self._bar.add_task("first step")

    def before_step(self, loop: Loop) -> None:
        if not self._bar.disable and not self._bar.live.is_started:
            self._bar.update(self._task, total=loop.steps, completed=loop.step)
            self._bar.start()

    def after_step(self, loop: Loop) -> None:
        self._bar.update(self._task, completed=loop.step)
        if loop.step % self._freq == 0 or loop.step == 1 or loop.is_over:
            row = loop.metrics()
            append_rows(self._path, [row])
            summary = self._summarise(row, loop.steps)
            self._bar.update(self._task, description=summary)
            logger.info(
                "step %d/%d  %s  grad_norm %.3f  lr %.2e",
                *(loop.step, loop.steps, summary, row["grad_norm"], row["lr"]),
                extra={"is_progress": True},
            )
            for name in [
                name for name, (level, _) in self._alarms.items() if row.get(name, 0) > level
            ]:
                logger.warning("%s", self._alarms.pop(name)[1])
        if loop.is_over:
            self.close()

    def _summarise(self, row: Row, steps: int) -> str:
        summary = "loss {loss:.4f}  {tokens_per_second:,.0f} tokens/s  MFU {mfu:.1%}".format(**row)
        summary += "".join(f"  {name} {row[name]:.3f}" for name in _WATCHED if name in row)
        if self._first is None or row["step"] <= self._first[1]:  # as after a rollback
            self._first = time.monotonic(), row["step"]
            return summary
        pace = (time.monotonic() - self._first[0]) / (row["step"] - self._first[1])
        return f"{summary}  {timedelta(seconds=round(pace * (steps - row['step'])))} left"

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
