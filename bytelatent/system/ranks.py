"""This process's place in a job, as its environment tells it."""

import os
import re
from dataclasses import dataclass

from bytelatent.core.seeds import derive_seed

# Names a file through which ranks on one machine meet, with no port to open or to collide on.
MEETING_FILE = "BYTELATENT_MEETING_FILE"


@dataclass(frozen=True)
class Place:
    rank: int
    ranks: int
    local_rank: int
    meeting_point: str
    """An `init_method` of torch.distributed."""


def own_place() -> Place | None:
    """Under torchrun's variables, which AzureML and our local launcher set too, or under srun."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        meeting = f"file://{env[MEETING_FILE]}" if MEETING_FILE in env else "env://"
        return Place(
            int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)), meeting
        )
    # A batch script has SLURM_PROCID too, but no step. In `srun --pty`, one task has the terminal.
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1 or "SLURM_PTY_PORT" in env:
        return None
    first_node = re.sub(r"\[(\d+)[^]]*]", r"\1", env["SLURM_STEP_NODELIST"]).partition(",")[0]
    # Below the ports that the kernel hands out.
    port = 20_000 + derive_seed(0, env["SLURM_JOB_ID"], env["SLURM_STEP_ID"]) % 12_000
    meeting = f"tcp://{env.get('MASTER_ADDR', first_node)}:{env.get('MASTER_PORT', port)}"
    return Place(int(env["SLURM_PROCID"]), tasks, int(env["SLURM_LOCALID"]), meeting)


def is_main_process() -> bool:
    place = own_place()
    return place is None or place.rank == 0


def variables_of_local_rank(rank: int, ranks: int, meeting_file: str) -> dict[str, str]:
    """Ranks on one machine talk over loopback only."""
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
        MEETING_FILE: meeting_file,
    }
