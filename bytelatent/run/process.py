"""Training in this process, or in ranks that it starts: python -m bytelatent.run.process FILE

FILE holds a list of runs as JSON: each one's config, and the copies of its plugins.
"""

import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console

from bytelatent.config.plugins import using_copies
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.launchers import local, slurm
from bytelatent.launchers.restarts import forget_restarts, note_crash
from bytelatent.launchers.tasks import exit_now, failing_hard
from bytelatent.reporting.logs import logging_to_console
from bytelatent.reporting.run import print_results
from bytelatent.run.status import is_finished
from bytelatent.system import locks, signals
from bytelatent.system.files import read_json, write_file, write_json
from bytelatent.system.ranks import MEETING_FILE, is_main_process, own_place
from bytelatent.system.run_folder import RunFolder
from bytelatent.system.silence import breaking_silence


def train_locally(config: RunConfig, plugins: Sequence[str] | None = None) -> None:
    """On as many ranks as the local launcher asks for. Returns once they have ended."""
    launcher = config.launcher
    variables = launcher.env | ({} if launcher.gpus_per_node else {"CUDA_VISIBLE_DEVICES": ""})
    if launcher.ranks == 1 and not variables and not launcher.max_restarts:
        train_here(config, plugins)
        return
    folder = RunFolder.at(config.dump_dir)
    if launcher.max_restarts and not locks.is_held(folder.lock):
        forget_restarts(folder)
    while failure := _train_on_ranks(config, plugins, variables):
        rank, status = failure
        cause = f"the run failed. The first entry of {folder.failures} has the cause."
        if status < 0:
            cause = f"rank {rank} was killed by {signal.Signals(-status).name}."
        if not launcher.max_restarts:
            sys.exit(f"error: {cause}")
        if reason := note_crash(folder, launcher.max_restarts):
            sys.exit(f"error: {cause} {reason}")


def _train_on_ranks(
    config: RunConfig, plugins: Sequence[str] | None, variables: Mapping[str, str]
) -> tuple[int, int] | None:
    """Returns the rank that crashed, and its status. A user's mistake is raised instead."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        command = command_for([(config, plugins)], scratch / "configs.json")
        failure = local.run_ranks(command, config.launcher.ranks, variables, scratch)
        if failure and (scratch / "error").exists():
            raise UserError((scratch / "error").read_text())
    return failure


def command_for(runs: Sequence[tuple[RunConfig, Sequence[str] | None]], file: Path) -> list[str]:
    write_json(file, [(config.model_dump(), plugins) for config, plugins in runs])
    return local.python_command("bytelatent.run.process", file)


def train_here(config: RunConfig, plugins: Sequence[str] | None = None) -> None:
    """As one rank of a job, or alone. In a SLURM job, a scheduler's signal ends in a requeue.

    `plugins` are the copies that were made of the config's when the run was launched.
    """
    is_slurms, console = slurm.own_job_id() is not None, Console(highlight=False)
    with (
        logging_to_console(console, is_main_process()),
        using_copies(plugins),
        # Nobody sits and waits for a job's log.
        _preemptible() if is_slurms else breaking_silence("working"),
    ):
        import torch

        from bytelatent.parallel.world import World
        from bytelatent.run.trainer import StoppedBeforeStart, Trainer

        if is_slurms and is_main_process():
            _check_schedulers_restart(RunFolder.at(config.dump_dir))
        with suppress(StoppedBeforeStart):
            config = (trainer := Trainer(config)).config
            trainer.fit()
        world = World.join(config.distributed.timeout_minutes)
        received = {number for each in world.gather(signals.received) for number in each}
        # In a user's own batch script, a SIGTERM may be meant for this command alone.
        if is_slurms and received and (signal.SIGUSR2 in received or "SLURM_STEP_ID" in os.environ):
            with world.together():  # a rank that left earlier could take the job down first
                if world.is_main and not is_finished(config):
                    _requeue(RunFolder.at(config.dump_dir))
            exit_now(0)
    if world.is_main:
        print_results(folder := RunFolder.at(config.dump_dir), console)
        if folder.report.exists():
            console.print(f"The report is {folder.report}", markup=False, soft_wrap=True)
    torch.compiler.reset()  # or a long sweep would reach the limit on recompilations


def _check_schedulers_restart(folder: RunFolder) -> None:
    """After a node has died, SLURM requeues the job by itself, and the script is never asked."""
    was_requeued = int(os.environ.get("SLURM_RESTART_COUNT", "0")) > 0
    if was_requeued and folder.step_under_way.exists() and (reason := note_crash(folder, None)):
        raise UserError(reason)


def _requeue(folder: RunFolder) -> None:
    if cause := slurm.requeue_own_job():
        message = f"The run is saved, but its job could not be requeued ({cause}). Submit it again."
        folder.note_failure(0, message)
        raise UserError(message)


@contextmanager
def _preemptible() -> Iterator[None]:
    """Holds signals from the start, and requeues a job whose time ends before it can stop."""
    is_over = threading.Event()

    def requeue_at_the_limit() -> None:
        while not is_over.wait(1):
            if signal.SIGTERM in signals.received:
                slurm.requeue_own_job(only_if_out_of_time=True)
                return

    if is_main_process():
        threading.Thread(target=requeue_at_the_limit, daemon=True).start()
    try:
        with signals.holding(signals.FROM_A_SCHEDULER):
            yield
    finally:
        is_over.set()


def _main(file: Path) -> None:
    runs = [(RunConfig.model_validate(values), plugins) for values, plugins in read_json(file)]
    if own_place() is None or MEETING_FILE not in os.environ:
        for config, plugins in runs:
            train_locally(config, plugins)
        return
    local.end_with_parent()
    try:
        train_here(*runs[0])
    except UserError as error:  # which the parent prints once, not every rank
        write_file(file.with_name("error"), str(error).encode(errors="backslashreplace"))
        exit_now(2)


if __name__ == "__main__":
    with failing_hard():
        _main(Path(sys.argv[1]))
