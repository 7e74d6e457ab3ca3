"""Runs a function as a job of its own, with one rank for each GPU."""

import logging
import math
import os
import shutil
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import submitit

from bytelatent.core.errors import UserError
from bytelatent.core.host import python_path, usable_cores

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SubmittedJob:
    job: submitit.Job[None]

    @property
    def description(self) -> str:
        kind = "SLURM job" if isinstance(self.job, submitit.SlurmJob) else "process"
        return f"{kind} {self.job.job_id} (log: {self._log})"

    @property
    def _log(self) -> Path:
        return self.job.task(0).paths.stdout

    def is_done(self) -> bool:
        return self.job.done()

    def last_words(self) -> str:
        lines = self._log.read_text(errors="replace").splitlines() if self._log.exists() else []
        return "\n".join(f"  | {line}" for line in lines[-4:])

    def cancel(self) -> None:
        self.job.cancel(check=False)


@dataclass(frozen=True)
class LocalCluster:
    """Processes on this machine: on GPUs that training leaves free or, without any, the CPU."""

    folder: Path
    ranks: int
    minutes: int
    gpus: list[str]
    is_local = True

    @classmethod
    def beside_training(
        cls, folder: Path, wanted: int, minutes: int, gpu_count: int
    ) -> "LocalCluster":
        if gpu_count == 0:
            return cls(folder, min(wanted, usable_cores()), minutes, [])
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else [str(n) for n in range(gpu_count)]
        free = gpus[int(os.environ.get("LOCAL_WORLD_SIZE", 1)) : gpu_count]
        if not free:
            logger.warning("No GPU is free here, so evaluations will share training's.")
        chosen = (free or gpus)[-wanted:]
        return cls(folder, len(chosen), minutes, chosen)

    def submit(self, function: Callable[[int], None], step: int) -> SubmittedJob:
        executor = submitit.LocalExecutor(self.folder / f"step{step}", max_num_timeout=0)
        executor.update_parameters(
            tasks_per_node=self.ranks, timeout_min=self.minutes, stderr_to_stdout=True
        )
        threads = max(1, usable_cores() // 2 // self.ranks)  # the other half is training's
        inside = {
            "CUDA_VISIBLE_DEVICES": ",".join(self.gpus),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(_free_port()),
        }
        with _fresh_environment({"OMP_NUM_THREADS": str(threads)}):
            return SubmittedJob(executor.submit(_run_task, function, step, inside))


@dataclass(frozen=True)
class SlurmCluster:
    """Jobs in the partition, account and quality of service of the one that is running."""

    folder: Path
    gpus: int
    minutes: int
    is_local = False

    @staticmethod
    def is_reachable() -> bool:
        return "SLURM_JOB_ID" in os.environ and shutil.which("sbatch") is not None

    def submit(self, function: Callable[[int], None], step: int) -> SubmittedJob:
        node_gpus = int(os.environ.get("SLURM_GPUS_ON_NODE", 8))
        nodes = next(
            n for n in range(math.ceil(self.gpus / node_gpus), self.gpus + 1) if self.gpus % n == 0
        )
        inherited = {
            key: os.environ.get(f"SLURM_JOB_{key.upper()}")
            for key in ("partition", "account", "qos")
        }
        executor = submitit.SlurmExecutor(self.folder / f"step{step}", max_num_timeout=0)
        executor.update_parameters(
            job_name=f"eval-{step}",
            nodes=nodes,
            gpus_per_node=self.gpus // nodes,
            ntasks_per_node=self.gpus // nodes,
            cpus_per_task=int(os.environ.get("SLURM_CPUS_PER_TASK", 1)),
            time=self.minutes,
            stderr_to_stdout=True,
            **{key: value for key, value in inherited.items() if value},
        )
        with _fresh_environment({}):
            return SubmittedJob(executor.submit(_run_task, function, step, {}))


def _run_task(function: Callable[[int], None], step: int, variables: Mapping[str, str]) -> None:
    if submitit.JobEnvironment().num_tasks > 1:
        ranks = submitit.helpers.TorchDistributedEnvironment()
        ranks.export(set_cuda_visible_devices=False, overwrite=True)
    os.environ.update(variables)
    try:
        function(step)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        os._exit(2)  # submitit would bury the message under two tracebacks


@contextmanager
def _fresh_environment(additions: Mapping[str, str]) -> Iterator[None]:
    """A job that inherits its parent's ranks, GPUs or SLURM limits dies of them."""
    before = dict(os.environ)
    inherited = [name for name in before if name.startswith("TORCHELASTIC_")]
    kept = {name: before[name] for name in ["SLURM_CONF"] if name in before}
    try:
        with submitit.helpers.clean_env([*inherited, "CUDA_VISIBLE_DEVICES"]):
            os.environ.update({**kept, **additions, "PYTHONPATH": python_path()})
            yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
