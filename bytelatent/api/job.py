"""`bl.Job`."""

import logging
import math
import time
from contextlib import closing
from pathlib import Path
from typing import Protocol

from rich.console import Console

from bytelatent.checkpoint.store import CheckpointStore
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.launchers.local import BackgroundProcess
from bytelatent.reporting.run import Run
from bytelatent.run.status import evaluation_job, has_reached_the_end, is_being_written
from bytelatent.system.display import last_lines
from bytelatent.system.long_tables import last_row
from bytelatent.system.progress import bar_for
from bytelatent.system.run_folder import RunFolder

logger = logging.getLogger(__name__)


class Handle(Protocol):
    @property
    def id(self) -> str | None: ...

    @property
    def log(self) -> Path: ...

    @property
    def state(self) -> str: ...

    def is_done(self) -> bool: ...

    def cancel(self) -> None: ...


class Unlaunched:
    """Stands for a run that needed no job: it is finished, or someone else's process trains it."""

    id = None

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self.log = folder, folder.log_of(0)

    @property
    def state(self) -> str:
        return "RUNNING" if is_being_written(self._folder) else "ENDED"

    def is_done(self) -> bool:
        return self.state != "RUNNING"

    def cancel(self) -> None:
        if not self.is_done():
            raise UserError(f"{self._folder.path} was started elsewhere. Stop it there.")


class Job:
    """A launched run. `bl.launch` makes one."""

    def __init__(self, config: RunConfig, handle: Handle) -> None:
        self._config, self._handle = config, handle
        self._folder = RunFolder.at(config.dump_dir)
        self._store = CheckpointStore(self._folder.checkpoints)

    def __repr__(self) -> str:
        return f"<Job {self.id or '-'} of {self._folder.path}: {self.state}>"

    @property
    def id(self) -> str | None:
        """SLURM's job id, or a process id."""
        return self._handle.id

    @property
    def log(self) -> Path:
        """The job's output."""
        return self._handle.log

    @property
    def state(self) -> str:
        """PENDING, RUNNING, COMPLETED, FAILED, CANCELLED, or another of SLURM's words."""
        state = self._handle.state
        is_shared = isinstance(self._handle, BackgroundProcess)  # with a sweep's later runs
        if is_shared and state != "RUNNING" and self._folder.planned_end.exists():
            return "COMPLETED"
        if state != "ENDED":
            return state
        # Nothing remembers how, so the folder must tell.
        is_complete = self._folder.planned_end.exists() or has_reached_the_end(self._config)
        return "COMPLETED" if is_complete else "FAILED"

    @property
    def run(self) -> Run:
        """The results so far, once the job has started."""
        return Run(self._folder.path)

    def done(self) -> bool:
        """Whether training and its evaluations have ended."""
        if not self._handle.is_done():
            return False
        owed = self._store.awaiting_evaluation()
        return not any(evaluation_job(self._folder, step) for step in owed)

    def wait(self, timeout: float | None = None) -> Run:
        """Waits for `done`, for at most `timeout` seconds. A job that failed raises its cause."""
        self._await(math.inf if timeout is None else timeout)
        state = self.state
        if state == "WRITTEN":
            raise UserError(f"{self.log} has only been written. Submit and follow it with az.")
        if state != "COMPLETED":
            cause = self._folder.first_failure() or last_lines(self.log)
            raise UserError(f"The job ended as {state}. Its log is {self.log}\n{cause}")
        if owed := self._store.awaiting_evaluation():
            logger.error(
                "The evaluation of step(s) %s failed or was lost: see %s. Launch again to retry.",
                *(", ".join(map(str, owed)), self._folder.eval_logs(owed[0])),
            )
        return self.run

    def cancel(self) -> None:
        """Stops training for good, after a save if there is time for one."""
        self._handle.cancel()

    def _await(self, timeout: float) -> None:
        start, name = time.monotonic(), self._folder.path.name
        with closing(bar_for(Console())) as bar:
            while True:
                is_done = self.done()
                step = last_row(self._folder.metrics).get("step", 0)
                bar.show(step, self._folder.read_config().get("steps", self._config.steps), name)
                if is_done:
                    return
                if (waited := time.monotonic() - start) >= timeout:
                    raise TimeoutError(f"{self} has not ended.")
                time.sleep(min(0.5 + waited / 30, 30, timeout - waited))  # squeue serves everyone
