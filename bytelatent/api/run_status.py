"""Tells from outside whether a run is finished, or has a job."""

import fcntl
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from bytelatent.checkpoint.store import CheckpointStore
from bytelatent.config.schema import RunConfig
from bytelatent.core.files import read_rows
from bytelatent.core.run_folder import RunFolder
from bytelatent.launchers.slurm import SlurmJob
from bytelatent.reporting.record import JobState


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


def job_states(folder: RunFolder) -> list[JobState]:
    """Training's, and that of each evaluation that is done or owed."""
    owed = CheckpointStore(folder.checkpoints).awaiting_evaluation()
    training = _training_state(folder)
    done = sorted({row["step"] for row in read_rows(folder.evals)} - {*owed})
    states = [JobState("evaluation", "finished", f"steps {', '.join(map(str, done))}")] * bool(done)
    for step in owed:
        name, logs = f"evaluation of step {step}", folder.eval_logs(step)
        if job := evaluation_job(folder, step):
            states.append(JobState(name, job.state.lower(), f"SLURM job {job.id}"))
        elif training.state == "running":
            states.append(JobState(name, "pending"))
        else:
            advice = f"The same command tries it again. See {logs}"
            states.append(JobState(name, "failed" if logs.exists() else "pending", advice))
    return [training, *states] if folder.config.exists() or not states else states


def _training_state(folder: RunFolder) -> JobState:
    saved = CheckpointStore(folder.checkpoints).steps()
    detail = f"newest checkpoint: step {saved[-1]}" if saved else "no checkpoint"
    steps, [last] = folder.read_config().get("steps"), read_rows(folder.metrics)[-1:] or [{}]
    if last.get("loss", 0) is None:
        return JobState("training", "diverged", f"The loss of step {last['step']} is not finite.")
    if saved[-1:] == [steps]:
        return JobState("training", "finished", detail)
    if folder.planned_end.exists():  # its checkpoints may have been deleted since
        return JobState("training", "finished" if last.get("step") == steps else "stopped", detail)
    if cause := folder.first_failure():
        return JobState("training", "failed", cause)
    if job := training_job(folder):
        return JobState("training", job.state.lower(), f"SLURM job {job.id}; {detail}")
    if is_being_written(folder):
        return JobState("training", "running" if folder.config.exists() else "pending", detail)
    return JobState("training", "interrupted", detail)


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
    except OSError:  # someone else's folder
        pass
    return False
