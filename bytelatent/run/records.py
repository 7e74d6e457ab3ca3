"""Takes a run folder for writing, and records what is about to run in it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import FileLock, Timeout

from bytelatent.checkpoint.store import CheckpointStore, Manifest
from bytelatent.config.compose import to_yaml
from bytelatent.core.errors import UserError
from bytelatent.run.preflight import Preflight
from bytelatent.system.files import remove_unfinished, write_file, write_json
from bytelatent.system.long_tables import last_row
from bytelatent.system.run_folder import RunFolder
from bytelatent.train.config import ResumeConfig

logger = logging.getLogger(__name__)


@contextmanager
def locking_folder(run: Preflight, newest_step: int) -> Iterator[None]:
    """Keeps other jobs out. The lock goes with the process, so a kill leaves none behind."""
    folder = run.folder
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
        run.keep_branch_point()
        if max(CheckpointStore(folder.checkpoints).steps(), default=0) != newest_step:
            raise UserError(f"Another job has moved {folder.path} on. Start again to resume there.")
        yield
    finally:
        lock.release()


def record_start(run: Preflight, step: int, environment: dict[str, Any]) -> None:
    folder = run.folder
    is_first = step == 0 or not folder.environment.exists()
    path = folder.environment if is_first else folder.logs / f"environment-{step}.json"
    remove_unfinished(path)
    remove_unfinished(folder.config)
    write_json(path, environment)
    for plugin in run.plugins:
        plugin.keep_in(folder.path)
    # Changes were accepted this once, not for every later start from the file.
    write_file(folder.config, to_yaml(run.config.model_copy(update={"resume": ResumeConfig()})))
    store = CheckpointStore(folder.checkpoints)
    store.remove_unfinished()
    for damaged in run.damaged.keys() & {each for each in store.steps() if each > step}:
        store.set_aside(damaged)
    if not run.damaged and (newest := folder.last_saved_step()) > step:
        logger.warning(
            "The checkpoint of step %d is gone, so the run goes on from step %d. "
            "The rows of later steps move to %s.",
            *(newest, step, folder.rewound),
        )
    folder.note_save(step)
    folder.forget_last_end()
    folder.rewind(step)
    if run.resumes and step == run.manifest.step and not run.is_branching:
        _warn_of_lost_rows(folder, run.resumes.manifest)
    # Under the first step that they affect, so that a rewind forgets them with that step.
    changes = [{"step": run.manifest.step + 1, **change._asdict()} for change in run.changes]
    folder.record(folder.changes, changes, ("step", "key"))


def _warn_of_lost_rows(folder: RunFolder, saved: Manifest) -> None:
    """A step's row is written before its checkpoint, but a crash of the machine may lose it."""
    frequency = saved.config["logging"]["freq"]
    expected = max(1, saved.step // frequency * frequency)
    if (last := last_row(folder.metrics).get("step", 0)) < expected:
        first = (last // frequency + 1) * frequency if last else 1
        steps = f"step {expected}" if first == expected else f"steps {first} to {expected}"
        logger.warning(
            "%s has lost the rows of %s. Training is not affected.", folder.metrics, steps
        )
