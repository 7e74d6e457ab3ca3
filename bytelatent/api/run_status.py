"""Tells from outside whether a run is finished, or has a job."""

import fcntl
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from bytelatent.checkpoint.store import CheckpointStore
from bytelatent.config.schema import RunConfig
from bytelatent.core.run_folder import RunFolder
from bytelatent.launchers.slurm import SlurmJob


def has_reached_the_end(config: RunConfig) -> bool:
    """Only the data tells how many steps some epochs are, and a checkpoint remembers that."""
    store = CheckpointStore(RunFolder.at(config.dump_dir).checkpoints)
    if config.epochs is None or (newest := store.newest()) is None or newest.find_damage():
        return config.epochs is None and store.steps()[-1:] == [config.steps]
    saved = newest.manifest
    return (saved.config["epochs"], saved.config["steps"]) == (config.epochs, saved.step)


def is_finished(config: RunConfig) -> bool:
    """It is trained, and each evaluation that it owes has a job."""
    folder = RunFolder.at(config.dump_dir)
    store = CheckpointStore(folder.checkpoints)
    owed = store.awaiting_evaluation() if config.eval.enabled else []
    is_trained = has_reached_the_end(config) and not store[store.steps()[-1]].find_damage()
    return is_trained and all(evaluation_job(folder, n) for n in owed)


def training_job(folder: RunFolder) -> SlurmJob | None:
    return SlurmJob.alive(folder.logs)


def evaluation_job(folder: RunFolder, step: int) -> SlurmJob | None:
    return SlurmJob.alive(folder.eval_logs(step))


@contextmanager
def claiming(folders: Sequence[RunFolder]) -> Iterator[list[int]]:
    """Marks runs as launched before their trainers start, for as long as these files are open."""
    with ExitStack() as opened:
        files = [opened.enter_context(folder.claim.open("a")) for folder in folders]
        for file in files:
            fcntl.flock(file, fcntl.LOCK_SH)
        yield [file.fileno() for file in files]


def is_being_written(folder: RunFolder) -> bool:
    """By any trainer, however it was started, or soon by one that has a claim."""
    try:
        for lock in (each for each in (folder.lock, folder.claim) if each.exists()):
            with lock.open("a") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
