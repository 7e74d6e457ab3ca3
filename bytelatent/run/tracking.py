"""Feeds the trackers while a run trains."""

from bytelatent.reporting.trackers import Entry
from bytelatent.run.publishing import trackers_of
from bytelatent.system.files import read_rows
from bytelatent.system.run_folder import RunFolder
from bytelatent.train.config import LoggingConfig
from bytelatent.train.loop import Callback, Loop


class Tracking(Callback):
    """For rank 0."""

    def __init__(self, config: LoggingConfig, folder: RunFolder) -> None:
        self._config, self._evals, self._trackers = config, folder.evals, trackers_of(folder)
        self._evals_changed = 0

    def on_start(self, loop: Loop) -> None:
        for tracker in self._trackers:
            tracker.send()

    def after_step(self, loop: Loop) -> None:
        if not (self._trackers and self._config.is_due(loop.step)):
            return
        entries = [Entry.of_metrics(loop.metrics())]
        changed = self._evals.stat().st_mtime_ns if self._evals.exists() else 0
        if changed != self._evals_changed:
            entries += map(Entry.of_evaluation, read_rows(self._evals))
        self._evals_changed = changed
        for tracker in self._trackers:
            tracker.send(entries)

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.finish()
