"""Where asynchronous evaluations and rollouts run: in jobs of their own, a rank for each GPU."""

import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import submitit

from bytelatent.launchers.config import Launcher, SlurmLauncher
from bytelatent.launchers.environment import outside_this_job
from bytelatent.launchers.slurm import NO_WARNING, Request, check_log_folder
from bytelatent.launchers.slurm_jobs import SlurmJob
from bytelatent.launchers.tasks import run_task
from bytelatent.system.host import python_path, usable_cores

logger = logging.getLogger(__name__)

# Options of sbatch that give a job's shape, its place or the time of its start.
_ABOUT_TRAINING_ALONE = (
    *("ntasks-per-node", "gpus-per-node", "gres", "mem", "mem-per-gpu", "exclusive", "nodelist"),
    *("dependency", "hold", "begin", "deadline"),
)


@dataclass(frozen=True)
class LocalJob:
    job: submitit.Job[None]

    @property
    def id(self) -> str:
        return self.job.job_id

    @property
    def log(self) -> Path:
        return self.job.task(0).paths.stdout

    def is_done(self) -> bool:
        return self.job.done()

    def cancel(self) -> None:
        self.job.cancel(check=False)


@dataclass(frozen=True)
class LocalCluster:
    """Processes on this machine: on GPUs that training leaves free or, without any, the CPU."""

    ranks: int
    minutes: int
    gpus: list[str]
    is_local = True

    @classmethod
    def beside_training(
        cls, wanted: int, minutes: int, gpu_count: int, unit: int = 1
    ) -> "LocalCluster":
        """With fewer ranks than are wanted if need be, but a multiple of `unit`."""
        if gpu_count == 0:
            return cls(max(unit, min(wanted, usable_cores()) // unit * unit), minutes, [])
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else [str(n) for n in range(gpu_count)]
        free = gpus[int(os.environ.get("LOCAL_WORLD_SIZE", 1)) : gpu_count]
        if len(free) < unit:
            logger.warning("Too few GPUs are free here, so a side job will share training's.")
            free = gpus
        chosen = free[-(min(wanted, len(free)) // unit * unit) :]
        return cls(len(chosen), minutes, chosen)

    def earlier_job(self, logs: Path) -> None:
        """A local one ends with its trainer."""

    def submit(self, function: Callable[[], None], logs: Path) -> LocalJob:
        executor = submitit.LocalExecutor(logs, max_num_timeout=0)
        executor.update_parameters(
            tasks_per_node=self.ranks, timeout_min=self.minutes, stderr_to_stdout=True
        )
        threads = max(1, usable_cores() // 2 // self.ranks)  # the other half is training's
        with outside_this_job({"OMP_NUM_THREADS": str(threads), "PYTHONPATH": python_path()}):
            return LocalJob(executor.submit(run_task, partial(_on_gpus, self.gpus, function)))


def _on_gpus(gpus: list[str], function: Callable[[], None]) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    function()


@dataclass(frozen=True)
class SlurmCluster:
    request: Request
    is_local = False

    @staticmethod
    def is_reachable() -> bool:
        return "SLURM_JOB_ID" in os.environ and shutil.which("sbatch") is not None

    def earlier_job(self, logs: Path) -> SlurmJob | None:
        """One that an earlier start submitted, if it is still queued or running."""
        return SlurmJob.alive(logs)

    def submit(self, function: Callable[[], None], logs: Path) -> SlurmJob:
        check_log_folder(logs)
        [job] = self.request.submit(logs, [partial(run_task, function)], python_path())
        job.record(logs)
        return job


def side_request(launcher: Launcher, name: str, gpus: int, minutes: int) -> Request:
    """Like training's, on whichever nodes have the GPUs free."""
    if not isinstance(launcher, SlurmLauncher):  # the user's own srun or sbatch started training
        env = os.environ
        launcher = SlurmLauncher(
            gpus_per_node=int(env.get("SLURM_GPUS_ON_NODE", 0)),
            cpus_per_gpu=int(env.get("SLURM_CPUS_PER_TASK", 4)),
            partition=env.get("SLURM_JOB_PARTITION"),
            account=env.get("SLURM_JOB_ACCOUNT"),
            qos=env.get("SLURM_JOB_QOS"),
        )
    has_gpus = launcher.gpus_per_node > 0 or "gpu" in str(launcher.sbatch.get("gres"))
    own = launcher.sbatch_options
    cores = str(own.get("cpus-per-task") or own.get("cpus-per-gpu"))
    share = launcher.ranks_per_node * (int(cores) if cores.isdigit() else launcher.cpus_per_gpu)
    changes = {
        **dict.fromkeys(_ABOUT_TRAINING_ALONE),
        "nodes": f"1-{gpus}",
        "ntasks": gpus,
        "gpus-per-task": launcher.typed_gpus(int(has_gpus)),
        **({"mem-per-cpu": f"{1024 * launcher.mem_gb // share}M"} if launcher.mem_gb else {}),
        "time": minutes,
        **NO_WARNING,
    }
    # Ranks that cannot see each other's GPUs cannot use the links between them.
    return Request(launcher, name, changes, ["--gpu-bind=none"] * has_gpus)
