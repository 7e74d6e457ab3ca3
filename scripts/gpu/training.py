"""The steps that train: `large_lm` for its speed, and a small model for its losses."""

import argparse
import logging
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, SupportsFloat

import bytelatent as bl
from bytelatent.launchers.local import end_with_parent, python_command, run_ranks
from bytelatent.system.gpus import is_emulated
from bytelatent.system.ranks import is_main_process
from scripts.bench import large_lm
from scripts.gpu.turns import record_findings

STARTED = time.monotonic()
SMALL_STEPS = 10
# The heads are as wide as large_lm's, and the warm-up is short enough for the model to learn.
SMALL = [
    "model={dim:256,n_layers:2,n_heads:2,vocab_size:null}",
    "data.seq_len=256",
    "optim={lr:1e-3,warmup:2}",
    "profiling.run=false",
]
PLAIN = ["distributed={compile:false,model_dtype:fp32}", "model.attn_impl=sdpa"]


def note(event: str) -> None:
    """After a timeout, the log then shows where the time went."""
    print(f"[{time.monotonic() - STARTED:.0f} s] {event}", flush=True)


@contextmanager
def our_steps(config: bl.RunConfig) -> Iterator[Callable[[], SupportsFloat]]:
    with bl.Trainer(config) as trainer:
        yield lambda: trainer.step()["loss"]


def measure_speed(options: argparse.Namespace, folder: Path, overrides: Sequence[str]) -> None:
    from scripts.bench.steps import timed
    from scripts.bench.titan_on_gpus import titan_steps

    updates = large_lm.WARMUP_STEPS + options.rounds * options.steps
    config = large_lm.config(folder, updates, options.gpus, [*overrides, *options.overrides])
    is_peer = options.job == "torchtitan"
    with titan_steps(config, updates) if is_peer else our_steps(config) as step:
        note("built the model and drew its weights")
        losses = [float(step()) for _ in range(large_lm.WARMUP_STEPS)]
        note("compiled and warmed up")
        speeds = []
        for _ in range(options.rounds):
            result = timed(step, config, options.steps, warmup=0)
            losses += result.losses
            speeds.append(result.speed)
            values = {"speeds": speeds, "losses": losses}
            record({"steps": len(losses), "peak_bytes": result.peak_bytes}, values)


def record_small_losses(options: argparse.Namespace, folder: Path) -> None:
    settings = {"fp32": PLAIN} if options.job == "cpu_losses" else {"fp32": PLAIN, "bf16": []}
    losses = {}
    for precision, overrides in settings.items():
        config = large_lm.config(folder / precision, SMALL_STEPS, 1, [*SMALL, *overrides])
        with our_steps(config) as step:
            losses[precision] = [float(step()) for _ in range(SMALL_STEPS)]
        note(f"trained in {precision}")
        record({"precisions": list(losses)}, {"losses": losses})


def record(facts: dict[str, Any], values: dict[str, Any]) -> None:
    """An emulated GPU's speeds and losses mean nothing, so they do not leave this process."""
    if is_main_process():
        record_findings(facts if is_emulated() else facts | values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["bf16", "torchtitan", "float8", "cpu_losses", "gpu_losses"])
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="set for the ranks, which this starts itself")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()

    if options.folder is None:
        # Even one GPU goes through FSDP and NCCL, as each of a real run's does.
        with tempfile.TemporaryDirectory() as folder:
            command = python_command("scripts.gpu.training", *sys.argv[1:], "--folder", folder)
            failure = run_ranks(command, options.gpus, {}, Path(folder))
        sys.exit(failure and "Rank {} ended with status {}.".format(*failure))

    end_with_parent()
    if is_emulated():
        logging.disable(logging.INFO)  # the trainer's progress would show speeds and losses
    if options.job.endswith("losses"):
        record_small_losses(options, options.folder)
    else:
        float8 = ["distributed.float8=tensorwise"] if options.job == "float8" else []
        measure_speed(options, options.folder / "run", float8)


if __name__ == "__main__":
    main()
