"""Tells from outside whether a run is finished, or has a job."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from bytelatent.checkpoint.store import CheckpointStore
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import DIVERGED
from bytelatent.launchers.slurm_jobs import SlurmJob
from bytelatent.reporting.record import JobState
from bytelatent.system import locks
from bytelatent.system.long_tables import last_row, rows_from
from bytelatent.system.run_folder import RunFolder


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
    done = sorted({row["step"] for row in rows_from(folder.evals)} - {*owed})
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
    steps, last = folder.read_config().get("steps"), last_row(folder.metrics)
    if last.get("loss", 0) is None:
        return JobState("training", "diverged", f"The loss of step {last['step']} is not finite.")
    if saved[-1:] == [steps]:
        return JobState("training", "finished", detail)
    if folder.planned_end.exists():  # its checkpoints may have been deleted since
        return JobState("training", "finished" if last.get("step") == steps else "stopped", detail)
    if cause := folder.first_failure():
        return JobState("training", "diverged" if DIVERGED in cause else "failed", cause)
    if job := training_job(folder):
        return JobState("training", job.state.lower(), f"SLURM job {job.id}; {detail}")
    if is_being_written(folder):
        return JobState("training", "running" if folder.config.exists() else "pending", detail)
    return JobState("training", "interrupted", detail)


@contextmanager
def claiming(folders: Sequence[RunFolder]) -> Iterator[list[int]]:
    """Marks runs as launched before their trainers start, for as long as these files are open."""
    with ExitStack() as opened:
        # On a file system without locks there is no mark until the trainer has taken its folder.
        held = (locks.hold(folder.claim, shared=True) for folder in folders)
        yield [opened.enter_context(file).fileno() for file in held if file]


def is_being_written(folder: RunFolder) -> bool:
    """By any trainer, however it was started, or soon by one that has a claim."""
    return locks.is_held(folder.lock) or locks.is_held(folder.claim, shared=True)
