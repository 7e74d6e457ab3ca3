"""Multiple choice against lm-eval's hf back end: python -m scripts.bench.scoring DATA_DIR

DATA_DIR holds piqa/ and arc_challenge/, as eval.data_dir does. Both contenders get lm-eval's own
requests, and must give each the same score. Last comes the time that apps.eval takes to start.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import bytelatent as bl
from bytelatent.evaluation.config import EvalConfig, HarnessConfig
from bytelatent.evaluation.harness import HarnessModel
from bytelatent.evaluation.tasks import TaskLoader
from bytelatent.parallel.world import World
from scripts.bench.contest import OURS, print_rates, take_turns

MODEL = "HuggingFaceTB/SmolLM2-135M"
BATCH_SIZES = (2, 4, 8, 16, 32)
Scores = list[tuple[float, bool]]


def requests_of(task: str, data_dir: str, limit: int) -> list[Instance]:
    config = EvalConfig(harness=HarnessConfig(tasks=[task]), data_dir=data_dir)
    built = TaskLoader(config).load(task)["tasks"][task]
    built.build_all_requests(limit=limit)
    return built.instances


def compare(task: str, data_dir: str, limit: int, rounds: int) -> None:
    requests, world = requests_of(task, data_dir, limit), World.alone()
    ours = HarnessModel(bl.load(MODEL, dtype="fp32")._model, world)
    peer = HFLM(MODEL, dtype="float32", device=str(world.device))

    def with_batch(size: int) -> Scores:
        peer.batch_size_per_gpu = size
        return peer.loglikelihood(requests, disable_tqdm=True)

    trials, _ = take_turns({str(size): partial(with_batch, size) for size in BATCH_SIZES}, 1)
    best = int(min(trials, key=trials.__getitem__))
    contenders: dict[str, Callable[[], Scores]] = {
        OURS: partial(ours.loglikelihood, requests),
        f"lm-eval hf, batch {best}": partial(with_batch, best),
    }
    seconds, scores = take_turns(contenders, rounds)
    gap = max(abs(a[0] - b[0]) for a, b in zip(*scores.values(), strict=True))
    if not gap < 1e-2:
        sys.exit(f"The log-likelihoods differ by {gap:.2g}: they do not do the same work.")
    print_rates(f"{task}, scores within {gap:.0e}", seconds, limit, "questions/s")


def time_start(data_dir: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        bl.Trainer(bl.load_config(["+experiment=debug", f"dump_dir={folder}", "steps=1"])).fit()
        command = [sys.executable, "-m", "apps.eval", f"model_path={folder}", f"dump_dir={folder}"]
        command += ["eval.harness={tasks:[piqa],limit:1}", f"eval.data_dir={data_dir}"]
        run = partial(subprocess.run, [*command, "eval.validation=null"], check=True)
        seconds, _ = take_turns({OURS: run}, rounds)
    print(f"\napps.eval on one item, from start to exit: at most {max(seconds[OURS]):.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir")
    parser.add_argument("--limit", type=int, default=64, help="questions of each task")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for task in ("piqa", "arc_challenge"):
        compare(task, arguments.data_dir, arguments.limit, arguments.rounds)
    time_start(arguments.data_dir, arguments.rounds)


if __name__ == "__main__":
    main()
