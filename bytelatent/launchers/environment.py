"""The environment that a new job starts from."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from bytelatent.system.ranks import MEETING_FILE

IN_BACKGROUND = "BYTELATENT_IN_BACKGROUND"
# Names a file by which a rank asks its batch script to requeue the job.
REQUEUE_REQUEST = "BYTELATENT_REQUEUE_REQUEST"
_OF_THIS_JOB = (
    *(IN_BACKGROUND, REQUEUE_REQUEST),
    *("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "TORCHELASTIC_", "MASTER_", MEETING_FILE),
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
)
_OF_THE_SITE = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")


@contextmanager
def outside_this_job(changes: Mapping[str, str | None]) -> Iterator[None]:
    """A job that inherits its parent's ranks or SLURM limits dies of them. None unsets."""
    inherited = [n for n in os.environ if n.startswith(_OF_THIS_JOB) and n not in _OF_THE_SITE]
    if MEETING_FILE in os.environ:  # then ranks talk over loopback, which a job on two nodes cannot
        inherited += ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"]
    wanted = dict.fromkeys(inherited) | dict(changes)
    before = {name: os.environ.get(name) for name in wanted}
    _set(wanted)
    try:
        yield
    finally:
        _set(before)


def _set(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
