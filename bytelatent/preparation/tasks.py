"""Shares tasks among any number of processes, on any machines that see one folder."""

import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bytelatent.system.files import read_json, write_json

logger = logging.getLogger(__name__)

# Given an empty folder of its own, it returns what is to be remembered of it, as JSON.
Task = Callable[[Path], Any]


def share(tasks: Sequence[Task], folder: Path, title: str | None = None) -> list[Any]:
    """Does those that nobody has done or is doing, then waits for the rest. Returns all results.

    A lock goes with its process, so the task of one that was killed falls to whoever waits for it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    results = [folder / f"{number}.json" for number in range(len(tasks))]
    for waits in (False, True):
        for task, result in zip(tasks, results, strict=True):
            if not result.exists() and _try(task, result, waits) and title:
                done = sum(1 for _ in folder.glob("[0-9]*.json"))
                logger.info("%s: %d of %d", title, done, len(tasks))
    return list(map(read_json, results))


def _try(task: Task, result: Path, waits: bool) -> bool:
    try:
        with FileLock(result.with_suffix(".lock"), blocking=waits):
            if result.exists():
                return False
            shutil.rmtree(own := result.with_suffix(""), ignore_errors=True)
            own.mkdir()
            try:
                write_json(result, task(own))
            except Exception:  # No later try could use half of a task.
                shutil.rmtree(own, ignore_errors=True)
                raise
            return True
    except Timeout:
        return False


def is_in_use(folder: Path) -> bool:
    """Whether some process is doing a task in it, or in a folder below it."""
    try:
        for lock in folder.rglob("*.lock"):
            with FileLock(lock, blocking=False):
                pass
    except Timeout:
        return True
    return False
