"""Tells from outside whether a run is finished, or has a job."""

from filelock import FileLock, Timeout

from bytelatent.checkpoint.store import CheckpointStore
from bytelatent.config.schema import RunConfig
from bytelatent.core.run_folder import RunFolder
from bytelatent.launchers.slurm import SlurmJob


def is_finished(config: RunConfig) -> bool:
    """It is trained, and each evaluation that it owes has a job."""
    folder = RunFolder.at(config.dump_dir)
    store = CheckpointStore(folder.checkpoints)
    owed = store.awaiting_evaluation() if config.eval.enabled else []
    return store.steps()[-1:] == [config.steps] and all(evaluation_job(folder, n) for n in owed)


def training_job(folder: RunFolder) -> SlurmJob | None:
    return SlurmJob.alive(folder.logs / "job.json")


def evaluation_job(folder: RunFolder, step: int) -> SlurmJob | None:
    return SlurmJob.alive(folder.eval_logs(step) / "job.json")


def is_being_written(folder: RunFolder) -> bool:
    """By any trainer, however it was started."""
    if not folder.lock.exists():
        return False
    try:
        with FileLock(folder.lock, blocking=False):
            return False
    except Timeout:
        return True
