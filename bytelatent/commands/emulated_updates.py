"""Real updates of one rank of a run, on the emulated GPU, without its data or its weights.

`emulate` starts this module again in a process that has the emulated GPU, and hands it a folder.
"""

import logging
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from bytelatent.commands.stand_ins import typical_values, with_stand_ins
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.emulation.building import emulating_environment
from bytelatent.emulation.counts import WARMUP_UPDATES, Counts, count_update
from bytelatent.emulation.events import allow_overcommit
from bytelatent.emulation.peers import as_rank
from bytelatent.emulation.values import ComputingOnTheHost
from bytelatent.launchers.environment import outside_this_job
from bytelatent.launchers.tasks import exit_now
from bytelatent.parallel.device import kernel_settings
from bytelatent.parallel.world import World
from bytelatent.run.assembly import build_loop, check_parts
from bytelatent.run.preflight import preflight
from bytelatent.run.stand_in import StandIn, stand_ins_of
from bytelatent.system.files import read_json, write_json
from bytelatent.system.gpus import Gpu
from bytelatent.system.host import python_path
from bytelatent.train.loop import Loop


def emulate(config: RunConfig, rank: int, ranks: int, gpu: Gpu) -> dict[str, Any]:
    """The fields of `Counts`. `config` has its vocabulary's size and its global batch."""
    with tempfile.TemporaryDirectory() as name, outside_this_job({"PYTHONPATH": python_path()}):
        folder = Path(name)
        environment = emulating_environment(gpu.chip, int(gpu.memory_gib * 2**30))
        # Compiled kernels are kept for the next time, but not the indexes of made-up data.
        environment["BYTELATENT_CACHE"] = str(folder / "cache")
        environment["TMPDIR"] = name
        request = {"config": config.model_dump(), "rank": rank, "ranks": ranks}
        write_json(folder / "request.json", request)
        print(f"Emulating rank {rank} of {ranks}. Compiling may take minutes.", file=sys.stderr)
        # Standard output is kept for the plan, which may be JSON.
        command = [sys.executable, "-m", __name__, name]
        subprocess.run(command, env=environment, stdout=2, check=False)
        if not (folder / "answer.json").exists():
            sys.exit("error: the run does not start on the emulated GPU. The cause is above.")
        answer = read_json(folder / "answer.json")
    if "refusal" in answer:
        raise UserError(answer["refusal"])
    return answer


def count_run(config: RunConfig, rank: int, ranks: int) -> Counts:
    """In a process that has the emulated GPU, and on made-up data."""
    with (
        tempfile.TemporaryDirectory() as folder,
        emulated_run(with_stand_ins(config, Path(folder)), rank, ranks) as update,
    ):
        for _ in range(WARMUP_UPDATES):
            update()
        return count_update(update)


@contextmanager
def emulated_run(config: RunConfig, rank: int, ranks: int) -> Iterator[Callable[[], None]]:
    """Yields a function that makes the rank's next update, on the config's own data.

    No weights are read. The loop has no callbacks, so nothing is logged, saved or evaluated.
    """
    with as_rank(rank, ranks) if ranks > 1 else nullcontext():
        run = replace(preflight(config, ranks), fills_weights=False)
        run.folder.logs.mkdir(parents=True)
        world = World.join() if ranks > 1 else World.alone()
        check_parts(run, world)
        with (
            kernel_settings(run.config.distributed, world.device),
            ComputingOnTheHost(),
            typical_values(config),
        ):
            loop = build_loop(run, world.laid_out(run.layout))
            stand_ins = stand_ins_of(config)
            for stand_in in stand_ins:
                stand_in.after_building(loop, run.manifest.model.vocab_size or 0)
            with closing(loop.source):
                yield partial(_update, loop, stand_ins)


def _update(loop: Loop, stand_ins: list[StandIn]) -> None:
    for stand_in in stand_ins:
        stand_in.before_update(loop)
    loop.update()


def _answer(folder: Path) -> None:
    request = read_json(folder / "request.json")
    config = RunConfig.model_validate(request["config"])
    allow_overcommit()
    # The data is made up, so its warnings would say nothing of the user's.
    logging.getLogger("bytelatent.data").setLevel(logging.ERROR)
    try:
        answer = asdict(count_run(config, request["rank"], request["ranks"]))
    except UserError as error:
        answer = {"refusal": str(error)}
    write_json(folder / "answer.json", {"rank": request["rank"], **answer})


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
    exit_now(0)
