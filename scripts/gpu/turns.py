"""Runs commands one after another within a common deadline, whatever each of them does."""

import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bytelatent.system.files import read_json, write_json

FINISHED, FAILED, TIMED_OUT, NOT_RUN = "finished", "failed", "timed out", "not run"
FINDINGS_FILE = "BYTELATENT_FINDINGS_FILE"
"""The variable that names the JSON file into which a step writes what it has found."""

_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_TO_DIE = 10
_LINES_OF_A_FAILURE = 15


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    reserved_seconds: float
    """What the steps before it must leave. It also gets the time that they do not use."""
    variables: Mapping[str, str] = field(default_factory=dict)
    obstacle: str | None = None
    """Why it cannot run here."""


@dataclass(frozen=True)
class Outcome:
    status: str
    seconds: float = 0.0
    findings: Mapping[str, Any] = field(default_factory=dict)
    """What it wrote before it ended, also if it then failed."""
    cause: str = ""
    """The obstacle, or the last lines of a step that did not finish."""


def record_findings(findings: Mapping[str, Any]) -> None:
    """For the process of a step. Replaces what it has recorded before."""
    write_json(Path(os.environ[FINDINGS_FILE]), findings)


def take_turns(
    steps: Sequence[Step], deadline: float, log: Path, scratch: Path
) -> Iterator[tuple[Step, Outcome]]:
    """Yields each outcome before the next step starts. `deadline` is a `time.monotonic()`.

    Every descendant of this process is killed after each step, so it must have no others.
    """
    _adopt_orphans()
    for index, step in enumerate(steps):
        if step.obstacle:
            yield step, Outcome(NOT_RUN, cause=step.obstacle)
            continue
        left = max(0.0, deadline - time.monotonic())
        reserved = sum(each.reserved_seconds for each in steps[index:] if not each.obstacle)
        if left >= reserved:
            limit = step.reserved_seconds + (left - reserved)
        else:  # every reservation shrinks in proportion
            limit = left * step.reserved_seconds / reserved
        yield step, _run(step, limit, log, scratch / f"{step.name}.json")


def _run(step: Step, limit: float, log: Path, findings: Path) -> Outcome:
    start = time.monotonic()
    variables = {**os.environ, **step.variables, FINDINGS_FILE: str(findings)}
    heading = f"=== {step.name}, for at most {limit:.0f} s"
    print(heading, flush=True)
    with log.open("ab") as output:
        output.write(f"\n{heading}\n".encode())
        output.flush()
        first_byte = output.tell()
        try:
            process = subprocess.Popen(
                step.command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
            status = FINISHED if process.wait(limit) == 0 else FAILED
        except subprocess.TimeoutExpired:
            status = TIMED_OUT
        finally:
            _kill_descendants()
    lines = log.read_bytes()[first_byte:].decode(errors="replace").splitlines()
    return Outcome(
        status,
        round(time.monotonic() - start, 1),
        read_json(findings) if findings.exists() else {},
        "" if status == FINISHED else "\n".join(lines[-_LINES_OF_A_FAILURE:]),
    )


def _adopt_orphans() -> None:
    """Ranks and evaluations leave their parent's process group, and would keep their GPU memory
    after it is killed. Linux now makes such orphans children of this process."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _kill_descendants() -> None:
    """A generation at a time, since the children of a killed child become ours."""
    give_up = time.monotonic() + _SECONDS_TO_DIE  # no signal ends a process stuck in a driver
    while (children := _children()) and time.monotonic() < give_up:
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, os.WNOHANG)
        time.sleep(0.02)


def _children() -> list[int]:
    """Without psutil, which may be among the packages that this machine lacks."""
    children = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):  # it has ended in the meantime
            # The line reads "pid (command) state parent ...", and a command may hold anything.
            after_command = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2]
            if int(after_command.split()[1]) == os.getpid():
                children.append(int(pid))
    return children
