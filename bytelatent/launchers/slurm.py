"""Submits functions to SLURM through submitit, and asks squeue what became of them."""

import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from bytelatent.core.errors import UserError
from bytelatent.core.files import read_json, write_json
from bytelatent.core.run_folder import JOB_RECORD
from bytelatent.launchers.config import SlurmLauncher
from bytelatent.launchers.environment import IN_BACKGROUND, outside_this_job

_FINAL_STATES = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "ENDED"),
    *("OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL", "DEADLINE"),
)
_PATIENCE_SECONDS = 20
# For a job with nothing to save. submitit always asks for some signal, and this one is harmless.
NO_WARNING = {"signal": "CONT@0"}


def _call(*command: str) -> subprocess.CompletedProcess[str]:
    """Never raises: a controller that is slow or away must not end a run."""
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_PATIENCE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


@dataclass(frozen=True)
class SlurmJob:
    """submitit's own job needs accounting to tell its state, and not every cluster has that."""

    id: str
    log: Path
    """Rank 0's output. The other ranks' lie beside it."""

    @property
    def state(self) -> str:
        """SLURM's word; ENDED once it has forgotten the job, and UNKNOWN if it does not answer."""
        answer = _call("squeue", "--noheader", "--states=all", f"--jobs={self.id}", "--format=%T")
        if answer.returncode and "Invalid job id" not in answer.stderr:
            return "UNKNOWN" if shutil.which("squeue") else "ENDED"
        return next(iter(answer.stdout.split()), "ENDED")

    def is_done(self) -> bool:
        return self.state in _FINAL_STATES

    def cancel(self) -> None:
        _call("scancel", self.id)

    def record(self, logs: Path) -> None:
        path = logs / JOB_RECORD
        write_json(path, {"id": self.id, "log": str(self.log), "at": str(path.resolve())})

    @classmethod
    def alive(cls, logs: Path) -> Self | None:
        """The recorded job, if it is queued or running. A copy of a run has no claim on it."""
        record = logs / JOB_RECORD
        saved = read_json(record) if record.exists() else {}
        if saved.get("at") != str(record.resolve()):
            return None
        job = cls(saved["id"], Path(saved["log"]))
        return None if job.is_done() else job


@dataclass(frozen=True)
class Request:
    """One job's resources: the launcher's, with some of sbatch's options replaced."""

    launcher: SlurmLauncher
    name: str
    changes: Mapping[str, Any] = field(default_factory=dict)
    srun_options: Sequence[str] = ()

    @property
    def options(self) -> dict[str, Any]:
        launcher, minutes = self.launcher, self.launcher.time_minutes
        options = {
            "job-name": re.sub(r"[\x00-\x1f\\]", "_", self.name),
            "nodes": launcher.nodes,
            "ntasks-per-node": launcher.ranks_per_node,
            "gpus-per-node": launcher.typed_gpus(launcher.gpus_per_node),
            "cpus-per-task": launcher.cpus_per_gpu,
            "mem": launcher.mem_gb and f"{launcher.mem_gb}G",
            "time": minutes,
            "signal": f"USR2@{launcher.warning_seconds or min(300, 15 * (minutes or 20))}",
            "requeue": True,
            **{
                key: getattr(launcher, key) for key in ("partition", "account", "qos", "constraint")
            },
            **{key.replace("_", "-"): value for key, value in launcher.sbatch.items()},
            **self.changes,
        }
        return {key: value for key, value in options.items() if value}

    def check(self) -> None:
        """Asks SLURM whether it would take the job."""
        check_installed()
        flags = [
            f"--{k}" if value is True else f"--{k}={value}" for k, value in self.options.items()
        ]
        with self._environment():
            answer = _call("sbatch", "--test-only", *flags, "--wrap=true")
        if answer.returncode:
            partitions = _call("sinfo", "--noheader", "--format=%R (%D nodes, %c CPUs, %G, %l)")
            listing = "; ".join(partitions.stdout.splitlines())
            raise UserError(
                f"SLURM refuses {shlex.join(flags)}\n{answer.stderr.strip()}\n"
                f"Change the launcher's keys. The partitions are: {listing or 'unknown'}."
            )

    def submit(
        self, folder: Path, functions: Sequence[Callable[[], None]], code: str
    ) -> list[SlurmJob]:
        """Several functions make one job array. Each runs on every rank of its job.

        `code` goes first on the PYTHONPATH, before what the user's own settings put there.
        """
        import submitit

        options, exported = self.options, self.launcher.env | {"PYTHONSAFEPATH": "1"}
        executor = submitit.SlurmExecutor(folder)
        executor.update_parameters(
            time=None,
            wckey=None,
            array_parallelism=self.launcher.max_parallel,
            stderr_to_stdout=True,
            # Spelt as submitit does, so that they take the place of its defaults.
            additional_parameters={key.replace("-", "_"): value for key, value in options.items()},
            setup=[
                "set -e",
                *self.launcher.setup,
                *(f"export {name}={shlex.quote(value)}" for name, value in exported.items()),
                f"export PYTHONPATH={shlex.quote(code)}${{PYTHONPATH:+:$PYTHONPATH}}",
            ],
            srun_args=[
                "--kill-on-bad-exit=1",
                f"--cpus-per-task={options['cpus-per-task']}",
                *self.srun_options,
            ],
        )
        try:
            with self._environment():
                jobs = executor.submit_array(functions)
        except submitit.core.utils.FailedJobError as error:
            raise UserError(f"sbatch did not take the job: {error}") from None
        return [SlurmJob(job.job_id, job.paths.stdout) for job in jobs]

    def _environment(self) -> AbstractContextManager[None]:
        # These variables would win over the options in the script.
        names = [key.upper().replace("TIME", "TIMELIMIT").replace("-", "_") for key in self.options]
        return outside_this_job(
            dict.fromkeys(["CUDA_VISIBLE_DEVICES", *(f"SBATCH_{n}" for n in names)])
        )


def check_installed() -> None:
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise UserError(
            "This launcher needs SLURM's sbatch and srun, which are not on the PATH. "
            "Run it on a login node, or use launcher=local."
        )


def check_log_folder(folder: Path) -> None:
    if odd := re.search(r"[%\\:\x00-\x1f]", str(folder)):
        raise UserError(
            f"A SLURM job cannot keep its logs and code under {folder}, because of the "
            f"{odd[0]!r} in it. Choose another name or dump_dir."
        )


def own_job_id() -> str | None:
    """Not of a notebook's job, in whose background this process happens to run."""
    is_ours = shutil.which("scontrol") and IN_BACKGROUND not in os.environ
    return os.environ.get("SLURM_JOB_ID") if is_ours else None


def requeue_own_job(only_if_out_of_time: bool = False) -> str | None:
    """Returns why it could not. A job that SLURM is ending is left to it: scancel is for good, and
    the site's rules decide about a preempted one."""
    job = own_job_id() or ""
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):  # one member's own id is also the array's
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    for pause in (0, 1, 3):
        time.sleep(pause)
        answer = _call("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T %r")
        if answer.returncode:
            continue
        is_running = "RUNNING" in answer.stdout and not only_if_out_of_time
        if not (is_running or "TimeLimit" in answer.stdout):
            return None
        if not (answer := _call("scontrol", "requeue", job)).returncode:
            return None
    return answer.stderr.strip()
