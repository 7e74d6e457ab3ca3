"""Asks SLURM what became of a job, on whichever cluster it runs."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from bytelatent.system.files import read_json, write_json
from bytelatent.system.run_folder import JOB_RECORD

_FINAL_STATES = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "ENDED"),
    *("OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL", "DEADLINE"),
)
_PATIENCE_SECONDS = 20
# A user's defaults in these variables would hide a job, or address another cluster's.
_DEFAULTS_OF_COMMANDS = ("SQUEUE_", "SCANCEL_", "SLURM_CLUSTERS")


def call(*command: str, env: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Never raises: a controller that is slow or away must not end a run."""
    try:
        return subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
            env=env,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def call_on(cluster: str | None, program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    """None is this machine's own cluster. Naming one needs SLURM's accounting database."""
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_DEFAULTS_OF_COMMANDS)
    }
    address = [f"--clusters={cluster}"] if cluster else []
    return call(program, *address, *arguments, env=env)


@cache
def local_cluster() -> str | None:
    """The name of the cluster that this machine belongs to, if its controller answers."""
    for line in call_on(None, "scontrol", "show", "config").stdout.splitlines():
        key, _, value = line.partition("=")
        if key.strip() == "ClusterName":
            return value.strip()
    return None


@dataclass(frozen=True)
class SlurmJob:
    """submitit's own job needs accounting to tell its state, and not every cluster has that."""

    id: str
    log: Path
    """Rank 0's output. The other ranks' lie beside it."""
    cluster: str | None = None
    """Where sbatch sent it, if it was told to choose. Each cluster counts its own ids."""

    @property
    def state(self) -> str:
        """SLURM's word; ENDED once it has forgotten the job, and UNKNOWN if it does not answer."""
        options = ("--noheader", "--states=all", f"--jobs={self.id}", "--format=%T")
        answer = call_on(self.cluster, "squeue", *options)
        if answer.returncode and "Invalid job id" not in answer.stderr:
            return "UNKNOWN" if shutil.which("squeue") else "ENDED"
        # The name of a cluster is printed in spite of --noheader.
        states = (line for line in answer.stdout.splitlines() if not line.startswith("CLUSTER:"))
        return next(filter(None, map(str.strip, states)), "ENDED")

    def is_done(self) -> bool:
        return self.state in _FINAL_STATES

    def cancel(self) -> None:
        call_on(self.cluster, "scancel", self.id)

    def record(self, logs: Path) -> None:
        path = logs / JOB_RECORD
        place = {"cluster": self.cluster, "submitted_on": local_cluster()}
        write_json(path, {"id": self.id, "log": str(self.log), "at": str(path.resolve()), **place})

    @classmethod
    def last(cls, logs: Path) -> Self | None:
        """The recorded job, whatever became of it."""
        saved = _read_record(logs)
        return cls(saved["id"], Path(saved["log"]), saved.get("cluster")) if saved else None

    @classmethod
    def alive(cls, logs: Path) -> Self | None:
        """The recorded job, if it is queued or running."""
        if not (saved := _read_record(logs)):
            return None
        cluster, home = saved.get("cluster"), saved.get("submitted_on")
        if cluster is None and home and local_cluster() not in (home, None):
            # This is another cluster's login node. If it cannot ask the first one, then the run
            # has most likely been carried over, and must not wait for an answer for ever.
            job = cls(saved["id"], Path(saved["log"]), home)
            return None if job.state in (*_FINAL_STATES, "UNKNOWN") else job
        job = cls(saved["id"], Path(saved["log"]), cluster)
        return None if job.is_done() else job


def _read_record(logs: Path) -> dict[str, Any]:
    """It is empty for a copy of a run, which has no claim on the original's job."""
    record = logs / JOB_RECORD
    saved = read_json(record) if record.exists() else {}
    return saved if saved.get("at") == str(record.resolve()) else {}
