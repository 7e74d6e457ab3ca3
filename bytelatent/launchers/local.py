"""Processes on this machine."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bytelatent.launchers.environment import IN_BACKGROUND
from bytelatent.system import signals
from bytelatent.system.host import python_path, usable_cores
from bytelatent.system.ranks import variables_of_local_rank

_SECONDS_TO_FOLLOW_A_FAILURE = 10


def python_command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def run_ranks(
    command: Sequence[str], ranks: int, variables: Mapping[str, str], scratch: Path
) -> tuple[int, int] | None:
    """Waits for them all, and passes signals on. Returns the first that failed, and its status."""
    shared = {"OMP_NUM_THREADS": str(max(1, usable_cores() // ranks)), **os.environ, **variables}
    shared["PYTHONPATH"] = os.pathsep.join(
        filter(None, [python_path(), variables.get("PYTHONPATH")])
    )
    processes: list[subprocess.Popen[bytes]] = []
    try:
        with signals.holding(signals.ALL):
            for rank in range(ranks):
                own = variables_of_local_rank(rank, ranks, str(scratch / "meeting"))
                # In a group of their own, or they would get each Ctrl-C twice.
                processes.append(
                    subprocess.Popen(
                        command, env=shared | own, stdin=subprocess.PIPE, process_group=0
                    )
                )
            return _watch(processes)
    finally:
        for process in processes:
            with process:
                process.kill()


def _watch(processes: Sequence[subprocess.Popen[bytes]]) -> tuple[int, int] | None:
    failure, deadline, passed_on = None, float("inf"), 0
    while time.monotonic() < deadline:
        for number in signals.received[passed_on:]:
            passed_on += 1
            for process in processes:
                process.send_signal(number)
        statuses = [process.poll() for process in processes]
        if failure is None and (failed := [(s, rank) for rank, s in enumerate(statuses) if s]):
            status, rank = min(failed)  # a killed rank makes the others fail, not the reverse
            failure, deadline = (rank, status), time.monotonic() + _SECONDS_TO_FOLLOW_A_FAILURE
        if None not in statuses:
            break
        time.sleep(0.05)
    return failure


def end_with_parent() -> None:
    """For the ranks of `run_ranks`, whose input closes however their parent ends."""

    def wait() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


@dataclass(frozen=True)
class BackgroundProcess:
    """It outlives the notebook that starts it."""

    process: subprocess.Popen[bytes]
    log: Path

    @classmethod
    def start(cls, command: Sequence[str], log: Path, claims: Sequence[int]) -> "BackgroundProcess":
        """It inherits the open files in `claims`, and so their locks."""
        with log.open("ab") as output:
            process = subprocess.Popen(
                command,
                env=os.environ
                | {"PYTHONPATH": python_path(), "PYTHONUNBUFFERED": "1", IN_BACKGROUND: "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                pass_fds=claims,
            )
        return cls(process, log)

    @property
    def id(self) -> str:
        return str(self.process.pid)

    @property
    def state(self) -> str:
        states = {None: "RUNNING", 0: "COMPLETED", -signal.SIGTERM: "CANCELLED"}
        return states.get(self.process.poll(), "FAILED")

    def is_done(self) -> bool:
        return self.process.poll() is not None

    def cancel(self) -> None:
        self.process.terminate()
