"""What apps.prepare does: one preparation, in many processes."""

import logging
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

from rich.console import Console

from bytelatent.config.commands import PrepareCommand
from bytelatent.core.errors import UserError
from bytelatent.launchers.config import SlurmLauncher
from bytelatent.launchers.slurm import NO_WARNING, Request, check_log_folder
from bytelatent.launchers.snapshot import snapshot
from bytelatent.launchers.tasks import run_task
from bytelatent.preparation.pipeline import Preparation
from bytelatent.reporting.logs import logging_to_console
from bytelatent.run.blt.marking import check_entropy_model, marker_for
from bytelatent.run.fetching import fetch_model
from bytelatent.system.host import usable_cores
from bytelatent.system.silence import breaking_silence

logger = logging.getLogger(__name__)

_BYTES_WORTH_A_PROCESS = 2**24


def prepare(command: PrepareCommand) -> None:
    with logging_to_console(Console(highlight=False)), breaking_silence("preparing"):
        preparation, launcher = Preparation.plan(command), command.launcher
        check_entropy_model(command)
        is_finished = all(job.summary() for job in preparation.jobs)
        if isinstance(launcher, SlurmLauncher) and not is_finished:
            if command.entropy_model:
                fetch_model(command.entropy_model)
            _submit(preparation, launcher, command.processes or launcher.cpus_per_gpu)
            return
        size = sum(file.size for job in preparation.jobs for file in job.inputs) * (not is_finished)
        worthwhile = max(1, min(usable_cores(), size // _BYTES_WORTH_A_PROCESS))
        os.environ.update(launcher.env)
        with preparation.clearing_up_on_failure():
            _run_here(preparation, command.processes or worthwhile)


def _submit(preparation: Preparation, launcher: SlurmLauncher, processes: int) -> None:
    """An array of `launcher.nodes` equal jobs. They share out the work among themselves."""
    home = Path(preparation.config.root_dir).expanduser().absolute() / ".prepare"
    shape = {"nodes": 1, "ntasks-per-node": 1, "gpus-per-node": None, "cpus-per-task": processes}
    request = Request(launcher, "prepare", shape | NO_WARNING)
    check_log_folder(home)
    request.check()
    functions = [partial(run_task, partial(_run_here, preparation, processes))] * launcher.nodes
    for job in request.submit(home / "logs", functions, str(snapshot(home / "code"))):
        logger.info("Submitted job %s\n  log: %s", job.id, job.log)


def _run_here(preparation: Preparation, processes: int) -> None:
    if processes == 1:
        _take_part(preparation)
    else:
        try:
            with ProcessPoolExecutor(
                processes, multiprocessing.get_context("spawn"), _end_with_parent
            ) as pool:
                list(pool.map(_take_part, [preparation] * processes))
        except BrokenProcessPool:
            raise UserError(
                "A process was killed, perhaps for lack of memory. The same command goes on; "
                "buffer_mb and processes lower its needs."
            ) from None
    with logging_to_console(console := Console(highlight=False)):
        preparation.print_summary(console)


def _end_with_parent() -> None:
    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _take_part(preparation: Preparation) -> None:
    with logging_to_console(Console(highlight=False)):
        preparation.run(marker_for(preparation.config))
