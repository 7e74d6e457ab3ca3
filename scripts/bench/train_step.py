"""The real trainer against compiled transformers: python -m scripts.bench.train_step

Each contender runs in a process of its own, in turn, from the same weights and on the same
batches, and their losses must agree before any figure is printed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import psutil
import torch

import bytelatent as bl
from bytelatent.core.host import keep_freed_memory
from bytelatent.parallel.device import device_name, peak_flops, peak_memory_bytes
from bytelatent.parallel.world import World

SHAPES = {
    "cpu": "model.dim=384 model.n_layers=6 model.n_heads=6 model.ffn_dim=1024 "
    "model.vocab_size=32000 data.seq_len=1024 data.batch_size=2 distributed=compiled_fp32",
    # Two rows rather than four, so that the peer's logits fit in 80 GB.
    "large_lm": "model.dim=2048 model.n_layers=25 model.n_heads=16 model.multiple_of=256 "
    "model.vocab_size=128256 data.seq_len=4096 data.batch_size=2 distributed=compiled_bf16",
}
COMMON = "model.weight_tying=false optim.scheduler=constant optim.warmup=0 optim.lr=3e-4 eval=none"
WARMUP_STEPS = 3
OURS, PEER, TUNED_PEER = "bytelatent", "transformers", "transformers, our allocator settings"


@dataclass
class Result:
    losses: list[float]
    tokens_per_second: float
    peak_bytes: int
    matmul_limit: float | None = None


def timed(step: Callable[[], float], config: bl.RunConfig, steps: int) -> Result:
    losses = [step() for _ in range(WARMUP_STEPS)]
    start = time.perf_counter()
    losses += [step() for _ in range(steps)]
    tokens = steps * config.data.batch_size * config.data.seq_len
    speed = tokens / (time.perf_counter() - start)
    return Result(losses, speed, peak_memory_bytes(World.alone().device))


def run_ours(config: bl.RunConfig, steps: int) -> Result:
    """With its loader, logging and clipping. On a GPU it goes through FSDP and NCCL."""
    if torch.cuda.is_available():
        os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    with bl.Trainer(config) as trainer:
        result = timed(lambda: trainer.step()["loss"], config, steps)
        model: Any = trainer.model
        if model.device.type == "cpu":
            workers = [p for p in psutil.Process().children() if "workers" in p.cmdline()[-1]]
            result.peak_bytes += sum(worker.memory_info().rss for worker in workers)
    dtype = torch.bfloat16 if config.distributed.model_dtype == "bf16" else torch.float32
    peak = peak_flops(model.device, dtype)
    result.matmul_limit = peak / model.flops_per_token(config.data.seq_len)
    return result


def run_peer(config: bl.RunConfig, steps: int) -> Result:
    """The whole model with its loss in one compiled graph, SDPA and fused AdamW."""
    from scripts.bench.peer import llama_with_our_start, our_batches

    device = World.alone().device
    model, batches = llama_with_our_start(config, device), our_batches(config, WARMUP_STEPS + steps)
    return train(torch.compile(model), config, batches, steps)


def train(model: Any, config: bl.RunConfig, batches: list[bl.Batch], steps: int) -> Result:
    device, optim = World.alone().device, config.optim
    optimizer = torch.optim.AdamW(
        model.parameters(), optim.lr, (optim.beta1, optim.beta2), optim.epsilon, fused=True
    )
    optimizer.param_groups[0]["weight_decay"] = optim.weight_decay

    def step() -> float:
        batch = batches.pop(0).to(device)
        with torch.autocast(device.type, torch.bfloat16, config.distributed.model_dtype == "bf16"):
            loss = model(batch.tokens, labels=batch.tokens, shift_labels=batch.targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), optim.clip or float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return timed(step, config, steps)


def contend(name: str, shape: str, steps: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        overrides = [*SHAPES[shape].split(), *COMMON.split(), f"dump_dir='{folder}'"]
        config = bl.load_config(overrides)
        if name == TUNED_PEER:
            keep_freed_memory()
        return (run_ours if name == OURS else run_peer)(config, steps)


def report(results: dict[str, list[Result]], tolerance: float, unit: str = "tokens/s") -> None:
    ours = results[OURS]
    gap = max(
        abs(a - b)
        for runs in results.values()
        for run in runs
        for a, b in zip(run.losses, ours[0].losses, strict=True)
    )
    if not gap <= tolerance:
        sys.exit(f"The contenders' losses differ by {gap:.2g}: they do not do the same work.")
    print(
        f"{device_name(World.alone().device)}; torch {torch.__version__}; losses within {gap:.1g}"
    )
    print(f"| contender | {unit}, median | range | peak GB | our speed | our memory |")
    print("| --- | --- | --- | --- | --- | --- |")
    medians = {
        name: (
            statistics.median(run.tokens_per_second for run in runs),
            statistics.median(run.peak_bytes for run in runs) / 1e9,
        )
        for name, runs in results.items()
    }
    for name, (speed, memory) in medians.items():
        speeds = [run.tokens_per_second for run in results[name]]
        print(
            f"| {name} | {speed:,.5g} | {min(speeds):,.5g}-{max(speeds):,.5g} | {memory:.2f} "
            f"| {medians[OURS][0] / speed:.2f}x | {medians[OURS][1] / memory:.2f}x |"
        )
    if limit := max(run.matmul_limit or 0 for run in ours):
        print(f"| the matmul limit | {limit:,.0f} | | | | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="cpu")
    parser.add_argument("--rounds", type=int, help="5 on a CPU, 1 on a GPU")
    parser.add_argument("--steps", type=int, default=8, help="timed steps in each round")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender:
        print(json.dumps(asdict(contend(arguments.contender, arguments.shape, arguments.steps))))
        return

    def in_own_process(name: str, steps: int) -> Result:
        options = ["--contender", name, "--shape", arguments.shape, "--steps", str(steps)]
        output = subprocess.check_output([sys.executable, "-m", __spec__.name, *options], text=True)
        result = Result(**json.loads(output.splitlines()[-1]))
        print(f"{name}: {result.tokens_per_second:,.0f} tokens/s", file=sys.stderr)
        return result

    on_gpu = torch.cuda.is_available()
    if not on_gpu:  # fills the compile caches, so that no peak is the compiler's
        for name in (OURS, PEER):
            in_own_process(name, 1)
    results: dict[str, list[Result]] = {name: [] for name in (OURS, PEER, TUNED_PEER)[: 3 - on_gpu]}
    for _ in range(arguments.rounds or (1 if on_gpu else 5)):
        for name, runs in results.items():
            runs.append(in_own_process(name, arguments.steps))
    report(results, tolerance=0.1 if "bf16" in SHAPES[arguments.shape] else 1e-3)


if __name__ == "__main__":
    main()
