"""Submits functions to SLURM through submitit, and requeues the job that this process is in."""

import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bytelatent.core.errors import UserError
from bytelatent.launchers.config import SlurmLauncher
from bytelatent.launchers.environment import IN_BACKGROUND, REQUEUE_REQUEST, outside_this_job
from bytelatent.launchers.slurm_jobs import SlurmJob, call, call_on

# For a job with nothing to save. submitit always asks for some signal, and this one is harmless.
NO_WARNING = {"signal": "CONT@0"}
# The end of the batch script. Ranks in a container may not reach SLURM, but the script does.
# It never gets here once SLURM has begun to end the job.
_REQUEUE_IF_ASKED = f"""\
if [ -e "${REQUEUE_REQUEST}" ]; then
  rm "${REQUEUE_REQUEST}"
  unset SLURM_CLUSTERS
  member=${{SLURM_ARRAY_JOB_ID:+${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID}}
  job=${{member:-$SLURM_JOB_ID}}
  scontrol requeue "$job" || {{ sleep 4; scontrol requeue "$job"; }}
fi"""
# It comes before that, if crashes are to be restarted. Status 2 is a user's mistake, which would
# only repeat. A job that is no longer running was cancelled, or SLURM has requeued it already.
_AFTER_A_CRASH = """\
status=$?
unset SLURM_CLUSTERS ${!SQUEUE_@}
member=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
has_crashed() {
  [ $status -ne 0 ] && [ $status -ne 2 ] &&
    [ "$(squeue --noheader --format=%T --jobs="${member:-$SLURM_JOB_ID}")" = RUNNING ]
}"""


@dataclass(frozen=True)
class Request:
    """One job's resources: the launcher's, with some of sbatch's options replaced."""

    launcher: SlurmLauncher
    name: str
    changes: Mapping[str, Any] = field(default_factory=dict)
    srun_options: Sequence[str] = ()
    after_a_crash: Sequence[str] = ()
    """Arguments of Python. If the job fails and that command succeeds, the job is requeued."""

    @property
    def options(self) -> dict[str, Any]:
        launcher, minutes = self.launcher, self.launcher.time_minutes
        own = launcher.sbatch_options
        options = {
            "job-name": re.sub(r"[\x00-\x1f\\]", "_", self.name),
            "nodes": launcher.nodes,
            "ntasks-per-node": launcher.ranks_per_node,
            "gpus-per-node": launcher.typed_gpus(launcher.gpus_per_node),
            # sbatch forbids the two together.
            "cpus-per-task": None if own.get("cpus-per-gpu") else launcher.cpus_per_gpu,
            "mem": launcher.mem_gb and f"{launcher.mem_gb}G",
            "time": minutes,
            "signal": f"USR2@{launcher.warning_seconds or min(300, 15 * (minutes or 20))}",
            "requeue": True,
            **{
                key: getattr(launcher, key) for key in ("partition", "account", "qos", "constraint")
            },
            **own,
            **self.changes,
        }
        if self.changes.get("cpus-per-task"):
            options.pop("cpus-per-gpu", None)
        return {key: value for key, value in options.items() if value}

    @property
    def srun_arguments(self) -> list[str]:
        arguments = ["--kill-on-bad-exit=1"]
        if cores := self.options.get("cpus-per-task"):  # SLURM 22.05's srun does not inherit it.
            arguments.append(f"--cpus-per-task={cores}")
        return [*arguments, *self.launcher.srun_args, *self.srun_options]

    def check(self) -> None:
        """Asks SLURM whether it would take the job."""
        check_installed()
        flags = [
            f"--{k}" if value is True else f"--{k}={value}" for k, value in self.options.items()
        ]
        with self._environment():
            answer = call("sbatch", "--test-only", *flags, "--wrap=true")
        if answer.returncode:
            address = [flag for flag in flags if flag.startswith("--clusters=")]
            columns = "--format=%R (%D nodes, %c CPUs, %m MB, %G, time limit %l)"
            partitions = call("sinfo", *address, "--noheader", columns)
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
        executor = submitit.SlurmExecutor(folder, python=self.launcher.python)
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
                f"export {REQUEUE_REQUEST}={shlex.quote(str(folder))}/.requeue-$SLURM_JOB_ID",
                *(["set +e"] if self.after_a_crash else []),
            ],
            teardown=self._teardown(),
            srun_args=self.srun_arguments,
        )
        try:
            with self._environment(), _hearing_sbatch() as replies:
                jobs = executor.submit_array(functions)
        except submitit.core.utils.FailedJobError as error:
            raise UserError(f"sbatch did not take the job: {error}") from None
        chosen = re.search(r" on cluster (\S+)", "\n".join(replies))
        cluster = chosen[1] if chosen else None
        return [SlurmJob(job.job_id, job.paths.stdout, cluster) for job in jobs]

    def _teardown(self) -> list[str]:
        if not self.after_a_crash:
            return [_REQUEUE_IF_ASKED]
        # Python may exist only in the container that srun starts. The script's node is alive.
        srun = shlex.join(["srun", *self.launcher.srun_args])
        one_task = (
            '--overlap --nodes=1 --ntasks=1 --ntasks-per-node=1 --nodelist="$SLURMD_NODENAME"'
        )
        python = self.launcher.python or shlex.quote(sys.executable)
        question = f"{srun} {one_task} {python} {shlex.join(self.after_a_crash)}"
        decision = f'has_crashed && {question} && touch "${REQUEUE_REQUEST}"'
        return [_AFTER_A_CRASH, decision, _REQUEUE_IF_ASKED, "exit $status"]

    def _environment(self) -> AbstractContextManager[None]:
        # These variables would win over the options in the script.
        names = [key.upper().replace("TIME", "TIMELIMIT").replace("-", "_") for key in self.options]
        unset = ["CUDA_VISIBLE_DEVICES", *(f"SBATCH_{name}" for name in names)]
        if "clusters" in self.options:
            unset.append("SLURM_CLUSTERS")
        return outside_this_job(dict.fromkeys(unset))


@contextmanager
def _hearing_sbatch() -> Iterator[list[str]]:
    """Collects what sbatch prints, which alone tells the cluster that it chose.

    submitit keeps only the id. A subclass would not do, since it submits arrays from its own class.
    """
    from unittest.mock import patch

    from submitit import SlurmExecutor

    replies: list[str] = []
    read_id = SlurmExecutor._get_job_id_from_submission_command

    def hear(reply: str) -> str:
        replies.append(reply)
        return read_id(reply)

    with patch.object(SlurmExecutor, "_get_job_id_from_submission_command", staticmethod(hear)):
        yield replies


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
    can_requeue = shutil.which("scontrol") or REQUEUE_REQUEST in os.environ
    is_ours = can_requeue and IN_BACKGROUND not in os.environ
    return os.environ.get("SLURM_JOB_ID") if is_ours else None


def requeue_own_job(only_if_out_of_time: bool = False) -> str | None:
    """Returns why it could not. A job that SLURM is ending is left to it: scancel is for good, and
    the site's rules decide about a preempted one.

    Where SLURM does not answer, as in a container, the batch script is asked to do it.
    """
    job = own_job_id() or ""
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):  # one member's own id is also the array's
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    for pause in (0, 1, 3):
        time.sleep(pause)
        options = ("--noheader", "--states=all", f"--jobs={job}", "--format=%T %r")
        answer = call_on(None, "squeue", *options)
        if answer.returncode and REQUEUE_REQUEST in os.environ and not only_if_out_of_time:
            Path(os.environ[REQUEUE_REQUEST]).touch()
            return None
        if answer.returncode:
            continue
        is_running = "RUNNING" in answer.stdout and not only_if_out_of_time
        if not (is_running or "TimeLimit" in answer.stdout):
            return None
        if not (answer := call_on(None, "scontrol", "requeue", job)).returncode:
            return None
    return answer.stderr.strip()
