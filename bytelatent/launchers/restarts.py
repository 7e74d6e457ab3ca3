"""Decides whether a run that has crashed starts again.

A SLURM job's script asks as `python -m bytelatent.launchers.restarts LIMIT FOLDER...`, with one
folder for each member of its array. Status 0 means yes.
"""

import os
import sys
import time
from collections.abc import Sequence

from bytelatent.launchers.config import SlurmLauncher
from bytelatent.system.files import append_rows, read_rows
from bytelatent.system.run_folder import RunFolder


def restart_command(launcher: SlurmLauncher, folders: Sequence[RunFolder]) -> list[str]:
    """Python's arguments for that question. Empty if the runs are not to be restarted."""
    arguments = [str(launcher.max_restarts), *(str(folder.path) for folder in folders)]
    return ["-m", "bytelatent.launchers.restarts", *arguments] if launcher.max_restarts else []


def forget_restarts(folder: RunFolder) -> None:
    """Each launch by the user has all of its restarts."""
    for file in (folder.restarts, folder.step_under_way):
        file.unlink(missing_ok=True)


def note_crash(folder: RunFolder, limit: int | None) -> str | None:
    """Returns why the run does not start again, or None if it does.

    A restart without a `limit` is the scheduler's own, and does not count toward one.
    """
    earlier, step = read_rows(folder.restarts), _take_step_under_way(folder)
    if earlier and earlier[-1]["gave_up"]:
        return earlier[-1]["gave_up"]
    where = f"at step {step}" if step else "before its first step"
    used = sum(row["is_counted"] for row in earlier)

    reason = None
    if earlier and earlier[-1]["step"] == step:
        reason = f"The run has crashed twice {where}, so another restart would not help."
    elif limit is not None and used >= limit:
        reason = f"The run has crashed {where}, and launcher.max_restarts={limit} are used up."
    row = {"step": step, "time": time.strftime("%F %T"), "cause": folder.first_failure()}
    folder.logs.mkdir(parents=True, exist_ok=True)
    append_rows(folder.restarts, [row | {"is_counted": limit is not None, "gave_up": reason}])
    if reason:
        folder.note_failure(0, reason)
    else:
        count = "by the scheduler" if limit is None else f"{used + 1} of {limit}"
        print(f"The run has crashed {where}, and starts again ({count}).", file=sys.stderr)
    return reason


def _take_step_under_way(folder: RunFolder) -> int:
    """0 if the run has begun none since it last started."""
    if not folder.step_under_way.exists():
        return 0
    step = int(folder.step_under_way.read_text() or 0)
    folder.step_under_way.unlink()
    return step


if __name__ == "__main__":
    limit, *paths = sys.argv[1:]
    member = int(os.environ.get("SLURM_ARRAY_TASK_ID", "0")) if len(paths) > 1 else 0
    sys.exit(note_crash(RunFolder.at(paths[member]), int(limit)))
