"""Gets each checkpoint that awaits evaluation evaluated, those of an earlier start included."""

import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

from bytelatent.checkpoint.saver import Saver
from bytelatent.system import signals
from bytelatent.system.display import last_lines
from bytelatent.system.run_folder import RunFolder
from bytelatent.train.loop import Callback, Loop

logger = logging.getLogger(__name__)


class Job(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def log(self) -> Path: ...

    def is_done(self) -> bool: ...

    def cancel(self) -> None: ...


class Cluster(Protocol):
    @property
    def is_local(self) -> bool: ...

    def earlier_job(self, logs: Path) -> Job | None: ...

    def submit(self, function: Callable[[], None], logs: Path) -> Job: ...


class InlineEvaluations(Callback):
    """On the training ranks, which wait for it."""

    def __init__(self, settle: Callable[[int], None], saver: Saver, folder: RunFolder) -> None:
        self._settle, self._saver, self._folder = settle, saver, folder

    def on_start(self, loop: Loop) -> None:
        self._evaluate(loop)

    def after_step(self, loop: Loop) -> None:
        if self._saver.config.eval.is_due(loop.step) and not loop.is_over:
            with loop.watchdog.watching(False):
                self._evaluate(loop)

    def on_end(self, loop: Loop) -> None:
        self._evaluate(loop)

    def _evaluate(self, loop: Loop) -> None:
        with loop.world.together():
            self._saver.wait()
        for step in loop.world.gather(self._saver.store.awaiting_evaluation())[0]:
            self._settle(step)
            if loop.world.is_main:
                for line in self._folder.describe_evaluation(step):
                    logger.info(line)
                self._saver.prune()


class AsyncEvaluations(Callback):
    """In other jobs, which rank 0 submits and watches. Their failures never stop training."""

    _SECONDS_BETWEEN_LOOKS = 0.5
    _SECONDS_BETWEEN_QUESTIONS_TO_SLURM = 15

    def __init__(
        self,
        settle: Callable[[int], None],
        saver: Saver,
        folder: RunFolder,
        cluster: Cluster | None,
    ) -> None:
        """Only rank 0 has a `cluster`."""
        self._settle, self._saver, self._folder, self._cluster = settle, saver, folder, cluster
        self._is_local = cluster is not None and cluster.is_local
        self._running: dict[int, Job] = {}
        self._tried: set[int] = set()
        self._next_look = self._next_question = 0.0

    def on_start(self, loop: Loop) -> None:
        self._look()

    def after_step(self, loop: Loop) -> None:
        if time.monotonic() >= self._next_look or loop.is_over:
            self._look()

    def on_end(self, loop: Loop) -> None:
        self._next_question = 0
        self._look()
        if self._running and self._is_local:
            logger.info("Waiting for the evaluations that are left.")
        while True:
            # All ranks keep meeting, or the idle ones would time out.
            jobs, stops = len(self._running) * self._is_local, len(signals.received)
            totals = loop.world.sum_numbers({"jobs": jobs, "stops": stops})
            if not totals["jobs"] or totals["stops"]:
                break
            time.sleep(0.1)
            self._look()
        for step, job in {} if self._is_local else self._running.items():
            logger.info("Step %d's results will be added by %s", step, self._describe(job))

    def close(self) -> None:
        while self._is_local and self._running:
            self._running.popitem()[1].cancel()

    def _look(self) -> None:
        if self._cluster is None:
            return
        now, store = time.monotonic(), self._saver.store
        if may_ask := self._is_local or now >= self._next_question:
            self._next_question = now + self._SECONDS_BETWEEN_QUESTIONS_TO_SLURM
        for step, job in list(self._running.items()):
            has_succeeded = not self._is_local and not store[step].evaluation_mark.exists()
            if has_succeeded or (may_ask and job.is_done()):
                self._report(step, self._running.pop(step))
        for step in store.awaiting_evaluation():
            # Local jobs share this machine with training, so they take turns.
            if step not in self._tried and not (self._is_local and self._running):
                self._submit(self._cluster, step)
        self._next_look = time.monotonic() + self._SECONDS_BETWEEN_LOOKS

    def _submit(self, cluster: Cluster, step: int) -> None:
        self._tried.add(step)
        logs = self._folder.eval_logs(step)
        try:
            job = cluster.earlier_job(logs) or cluster.submit(partial(self._settle, step), logs)
        except Exception as error:
            _log_failure(step, f"could not be submitted: {error}")
        else:
            self._running[step] = job
            logger.info("Evaluating step %d in %s", step, self._describe(job))

    def _report(self, step: int, job: Job) -> None:
        for line in self._folder.describe_evaluation(step):
            logger.info(line, extra={"is_in_the_file": True})
        if self._saver.store[step].evaluation_mark.exists():
            _log_failure(step, f"failed in {self._describe(job)}\n{last_lines(job.log)}")
        self._saver.prune()

    def _describe(self, job: Job) -> str:
        return f"{'process' if self._is_local else 'SLURM job'} {job.id} (log: {job.log})"


def _log_failure(step: int, what: str) -> None:
    logger.error(
        "The evaluation of step %d %s\nIts checkpoint is kept, and the same command tries again.",
        *(step, what),
    )
