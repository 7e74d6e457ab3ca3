"""Has torch's CPU threads sleep rather than spin, while other processes want the cores too.

A thread that has done its share of an operation spins until the others have. On an idle machine
that is fastest. On a busy one, it keeps a core from the very thread that it waits for.

OpenMP reads its spin count only once, but cuts it to almost nothing whenever it has more threads
than the machine has cores (https://gcc.gnu.org/onlinedocs/libgomp/GOMP_005fSPINCOUNT.html). So
idle teams of threads are started and ended. The working team stays as it is, and so does rounding.
"""

import atexit
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

_SECONDS_BETWEEN_LOOKS = 0.5
# The share of that time for which our threads were ready to run, and had no core.
_BUSY, _CALM = 0.25, 0.1
_IDLE_TEAMS = 2  # With hyperthreads, one would not outnumber the cores.
_WORTH_A_TEAM = 2**17  # numbers in an operation


@cache
def give_way_when_busy() -> None:
    """For the rest of this process."""
    has_ended = threading.Event()
    watcher = threading.Thread(target=_watch, args=[has_ended], daemon=True)
    watcher.start()
    # They run in reverse. A thread that is within torch when Python exits would abort the process.
    atexit.register(watcher.join)
    atexit.register(has_ended.set)


def _watch(has_ended: threading.Event) -> None:
    teams, waited = IdleTeams(), _seconds_without_a_core()
    while not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
        before, waited = waited, _seconds_without_a_core()
        share = (waited - before) / _SECONDS_BETWEEN_LOOKS
        if share > _BUSY and torch.get_num_threads() > 1:
            teams.start()
        elif share < _CALM:
            teams.end()
    teams.end()


def _seconds_without_a_core() -> float:
    nanoseconds = 0
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # It has ended meanwhile, or the kernel keeps no such figures.
            nanoseconds += int((thread / "schedstat").read_text().split()[1])
    return nanoseconds / 1e9


class IdleTeams:
    """A thread that has run a parallel operation keeps its team for as long as it lives."""

    def __init__(self) -> None:
        self._leaders: list[threading.Thread] = []
        self._is_dismissed = threading.Event()

    def start(self) -> None:
        self._is_dismissed.clear()
        while len(self._leaders) < _IDLE_TEAMS:
            self._leaders.append(threading.Thread(target=self._lead, daemon=True))
            self._leaders[-1].start()

    def end(self) -> None:
        self._is_dismissed.set()
        while self._leaders:
            self._leaders.pop().join()

    def _lead(self) -> None:
        torch.ones(_WORTH_A_TEAM, device="cpu").add_(1)
        self._is_dismissed.wait()
