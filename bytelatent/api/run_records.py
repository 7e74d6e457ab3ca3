"""Takes a run folder for writing, and records what is about to run in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import FileLock, Timeout

from bytelatent.api.preflight import Preflight
from bytelatent.checkpoint.store import CheckpointStore
from bytelatent.config.compose import to_yaml
from bytelatent.core.errors import UserError
from bytelatent.core.files import write_file, write_json
from bytelatent.core.run_folder import RunFolder
from bytelatent.train.config import ResumeConfig


@contextmanager
def holding(folder: RunFolder, newest_step: int) -> Iterator[None]:
    """Keeps other jobs out. The lock goes with the process, so a kill leaves none behind."""
    lock = FileLock(folder.lock, thread_local=False)
    try:
        for needed in (folder.logs, folder.checkpoints):
            needed.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=1)
    except Timeout:
        raise UserError(
            f"Another job is writing {folder.path}. Wait for it, or give this run a new name."
        ) from None
    except OSError as error:
        raise UserError(
            f"Cannot write the run folder {folder.path}: {error.strerror}. Choose another dump_dir."
        ) from None
    try:
        if max(CheckpointStore(folder.checkpoints).steps(), default=0) != newest_step:
            raise UserError(f"Another job has moved {folder.path} on. Start again to resume there.")
        yield
    finally:
        lock.release()


def record_start(run: Preflight, step: int, environment: dict[str, Any]) -> None:
    folder = run.folder
    is_first = step == 0 or not folder.environment.exists()
    path = folder.environment if is_first else folder.logs / f"environment-{step}.json"
    write_json(path, environment)
    # Changes were accepted this once, not for every later start from the file.
    write_file(folder.config, to_yaml(run.config.model_copy(update={"resume": ResumeConfig()})))
    store = CheckpointStore(folder.checkpoints)
    store.remove_unfinished()
    for damaged in run.damaged.keys() & {each for each in store.steps() if each > step}:
        store.set_aside(damaged)
    folder.forget_last_end()
    folder.rewind(step)
    # Under the first step that they affect, so that a rewind forgets them with that step.
    changes = [{"step": run.manifest.step + 1, **change._asdict()} for change in run.changes]
    folder.record(folder.changes, changes, ("step", "key"))
