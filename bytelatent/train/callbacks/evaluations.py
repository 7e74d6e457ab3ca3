"""Gets each checkpoint that awaits evaluation evaluated, those of an earlier start included."""

import logging
import time
from collections.abc import Callable
from itertools import groupby
from typing import Protocol

from bytelatent.checkpoint.saver import Saver
from bytelatent.core.files import format_figure, read_rows
from bytelatent.core.run_folder import RunFolder
from bytelatent.train.loop import Callback, Loop

logger = logging.getLogger(__name__)


class Job(Protocol):
    @property
    def description(self) -> str:
        """Names the job and its log."""

    def is_done(self) -> bool: ...

    def last_words(self) -> str:
        """The end of the log."""

    def cancel(self) -> None: ...


class Cluster(Protocol):
    @property
    def is_local(self) -> bool: ...

    def submit(self, function: Callable[[int], None], step: int) -> Job: ...


class InlineEvaluations(Callback):
    """On the training ranks, which wait for it."""

    def __init__(self, settle: Callable[[int], None], saver: Saver, folder: RunFolder) -> None:
        self._settle, self._saver, self._folder = settle, saver, folder

    def on_start(self, loop: Loop) -> None:
        self._evaluate(loop)

    def after_step(self, loop: Loop) -> None:
        if self._saver.config.eval.is_due(loop.step) and not loop.is_over:
            self._evaluate(loop)

    def on_end(self, loop: Loop) -> None:
        self._evaluate(loop)

    def _evaluate(self, loop: Loop) -> None:
        with loop.world.together():
            self._saver.wait()
        for step in loop.world.gather(self._saver.store.awaiting_evaluation())[0]:
            self._settle(step)
            if loop.world.is_main:
                _log_results(self._folder, step)
                self._saver.prune()


class AsyncEvaluations(Callback):
    """In other jobs, which rank 0 submits and watches. Their failures never stop training."""

    _SECONDS_BETWEEN_LOOKS = 0.5

    def __init__(
        self, settle: Callable[[int], None], saver: Saver, folder: RunFolder, cluster: Cluster
    ) -> None:
        self._settle, self._saver, self._folder, self._cluster = settle, saver, folder, cluster
        self._running: dict[int, Job] = {}
        self._tried: set[int] = set()
        self._next_look = 0.0

    def on_start(self, loop: Loop) -> None:
        self._look()

    def after_step(self, loop: Loop) -> None:
        if time.monotonic() >= self._next_look or loop.is_over:
            self._look()

    def on_end(self, loop: Loop) -> None:
        self._look()
        if self._running and self._cluster.is_local:
            logger.info("Waiting for the evaluations that are left.")
            while self._running:
                time.sleep(0.1)
                self._look()
        for step, job in self._running.items():
            logger.info(
                "Step %d's results will be added to evals.jsonl by %s", step, job.description
            )

    def close(self) -> None:
        if self._cluster.is_local:
            while self._running:
                self._running.popitem()[1].cancel()

    def _look(self) -> None:
        for step in [step for step, job in self._running.items() if job.is_done()]:
            self._report(step, self._running.pop(step))
        for step in self._saver.store.awaiting_evaluation():
            # Local jobs share this machine with training, so they take turns.
            if step not in self._tried and not (self._cluster.is_local and self._running):
                self._submit(step)
        self._next_look = time.monotonic() + self._SECONDS_BETWEEN_LOOKS

    def _submit(self, step: int) -> None:
        self._tried.add(step)
        try:
            job = self._running[step] = self._cluster.submit(self._settle, step)
        except Exception as error:
            _log_failure(step, f"could not be submitted: {error}")
        else:
            logger.info("Evaluating step %d in %s", step, job.description)

    def _report(self, step: int, job: Job) -> None:
        _log_results(self._folder, step)
        if self._saver.store[step].evaluation_mark.exists():
            _log_failure(step, f"failed in {job.description}\n{job.last_words()}")
        self._saver.prune()


def _log_failure(step: int, what: str) -> None:
    logger.error(
        "The evaluation of step %d %s\nIts checkpoint is kept, and the same command tries again.",
        *(step, what),
    )


def _log_results(folder: RunFolder, step: int) -> None:
    rows = (row for row in read_rows(folder.evals) if row["step"] == step)
    for task, figures in groupby(rows, key=lambda row: row["task"]):
        text = "  ".join(f"{row['metric']} {format_figure(row['value'])}" for row in figures)
        logger.info("eval of step %d  %s  %s", step, task, text)
