"""A mixture of 64 experts, top 8, against transformers: python -m scripts.bench.experts

Each contender trains in a process of its own, in turn, from the same weights and on the same text,
with real routing. With --balance, it shows instead what bias balancing does to the busiest expert.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

import bytelatent as bl
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.export import export
from bytelatent.pretrained.starting import random_weights
from bytelatent.run.preflight import preflight
from scripts.bench.contest import OURS, Result, race
from scripts.bench.peer import our_batches
from scripts.bench.steps import (
    STEADY,
    TUNED,
    WARMUP_STEPS,
    plain_step,
    run_ours,
    timed,
    tune_allocator_for,
)

SHAPE = (
    "model.dim=384 model.n_layers=4 model.n_heads=6 model.moe={n_experts:64,top_k:8,expert_dim:128}"
    " data.seq_len=1024 data.batch_size=2 distributed=compiled_fp32 model.weight_tying=false"
)
# Its batched_mm copies a matrix for every token, which does not fit.
PEERS = ["grouped_mm", "grouped_mm, compiled" + TUNED, "grouped_mm" + TUNED, "eager"]
BALANCING = (
    "+scale=tiny model=minimax_m2 model.n_layers=2 model.moe={n_experts:64,top_k:8,expert_dim:16} "
    "data.batch_size=16 data.global_batch_size=32 optim.lr=1e-3 steps=300 eval=none "
    "checkpoint.dump.every=null checkpoint.eval.every=null logging.freq=1000"
)


def run_peer(config: bl.RunConfig, steps: int, name: str) -> Result:
    from transformers import AutoModelForCausalLM

    tune_allocator_for(name)
    shape, folder = preflight(config, ranks=1).manifest.model, Path(config.dump_dir, "start")
    start = Pretrained("", shape, lambda: random_weights(shape, config.seed), None)
    export(start, folder, "fp32", shard_bytes=2e7, check=False)
    model: Any = AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation=name.partition(",")[0], use_cache=False
    )
    model = torch.compile(model.train(), disable="compiled" not in name)
    batches = our_batches(config, WARMUP_STEPS + steps)
    return timed(plain_step(model, config, batches), config, steps)


def contend(name: str, steps: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        config = bl.load_config([*SHAPE.split(), *STEADY.split(), f"dump_dir='{folder}'"])
        return run_ours(config, steps) if name == OURS else run_peer(config, steps, name)


def show_balance() -> None:
    print("| bias_rate | busiest expert over the mean, last 50 steps | loss |\n| --- | --- | --- |")
    for rate in (0, 1e-3, 5e-3, 1e-2):
        with tempfile.TemporaryDirectory() as folder:
            settings = [f"model.routing.bias_rate={rate}", f"dump_dir='{folder}'"]
            with bl.Trainer(config := bl.load_config([*BALANCING.split(), *settings])) as trainer:
                rows = [trainer.step() for _ in range(config.steps)][-50:]
        load, loss = (
            statistics.fmean(r[key] for r in rows) for key in ("experts/max_load", "loss")
        )
        print(f"| {rate} | {load:.2f} | {loss:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each round")
    parser.add_argument("--balance", action="store_true")
    arguments = parser.parse_args()
    if arguments.balance:
        show_balance()
    else:  # a near tie in a router may fall either way, hence the tolerance
        counts = arguments.rounds, arguments.steps
        race(contend, [OURS, *PEERS], *counts, tolerance=1e-2, compiled=[OURS, PEERS[1]])


if __name__ == "__main__":
    main()
