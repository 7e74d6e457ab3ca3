"""Timed training steps: of our trainer, and of a peer's model in a plain loop."""

import os
import time
from collections.abc import Callable
from typing import Any, SupportsFloat

import psutil
import torch

import bytelatent as bl
from bytelatent.core.precision import DTYPES
from bytelatent.optim.schedule import learning_rate
from bytelatent.parallel.device import measured_flops, peak_memory_bytes
from bytelatent.parallel.world import World
from bytelatent.system.host import keep_freed_memory
from scripts.bench.contest import Result

WARMUP_STEPS = 2
STEADY = "optim.scheduler=constant optim.warmup=0 optim.lr=3e-4 eval=none"
TUNED = ", our allocator"  # ends the name of a peer that is lent our settings for glibc
Loss = Callable[[Any, bl.Batch], torch.Tensor]


def tune_allocator_for(peer: str) -> None:
    if peer.endswith(TUNED):
        keep_freed_memory()


def timed(
    step: Callable[[], SupportsFloat], config: bl.RunConfig, steps: int, warmup: int = WARMUP_STEPS
) -> Result:
    """The speed is of one device. A step may leave its loss on a GPU that is still at work."""
    losses = [float(step()) for _ in range(warmup)]
    start = time.perf_counter()
    unread = [step() for _ in range(steps)]
    losses += [float(loss) for loss in unread]  # which waits for the last update
    tokens = steps * config.data.batch_size * config.data.seq_len
    speed = tokens / (time.perf_counter() - start)
    return Result(losses, speed, peak_memory_bytes(World.alone().device))


def become_the_only_rank() -> None:
    """So that even one GPU goes through FSDP and NCCL."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


def run_ours(config: bl.RunConfig, steps: int, warmup: int = WARMUP_STEPS) -> Result:
    """With its loader, logging and clipping."""
    if torch.cuda.is_available():
        become_the_only_rank()
    with bl.Trainer(config) as trainer:
        result = timed(lambda: trainer.step()["loss"], config, steps, warmup)
        model: Any = trainer.model
        if model.device.type == "cpu":
            workers = [p for p in psutil.Process().children() if "workers" in p.cmdline()[-1]]
            result.peak_bytes += sum(worker.memory_info().rss for worker in workers)
    if not config.data.doc_masking:  # under which fewer scores are computed than counted
        dtype = DTYPES[config.distributed.precision_on(model.device.type)]
        peak = max(measured_flops(model.device, dtype) for _ in range(10))
        result.matmul_limit = peak / model.flops_per_token(config.data.seq_len)
    return result


def transformers_loss(model: Any, batch: bl.Batch) -> torch.Tensor:
    """transformers tells packed documents apart by their positions."""
    packing = {} if batch.segment_ids is None else {"position_ids": batch.positions}
    targets = batch.targets.masked_fill(batch.loss_weights == 0, -100)
    return model(batch.tokens, labels=batch.tokens, shift_labels=targets, **packing).loss


def plain_step(
    model: Any,
    config: bl.RunConfig,
    batches: list[bl.Batch],
    loss_of: Loss = transformers_loss,
    passes: int = 1,
) -> Callable[[], float]:
    """With fused AdamW, and the config's clipping and schedule. An update is `passes` batches."""
    device, optim = World.alone().device, config.optim
    upcoming = enumerate(batches[i : i + passes] for i in range(0, len(batches), passes))
    betas, decay = (optim.beta1, optim.beta2), optim.weight_decay
    optimizer = torch.optim.AdamW(model.parameters(), 0, betas, optim.epsilon, decay, fused=True)
    is_bf16 = config.distributed.precision_on(device.type) == "bf16"

    def step() -> float:
        done, microbatches = next(upcoming)
        losses = []
        for batch in microbatches:
            with torch.autocast(device.type, torch.bfloat16, is_bf16):
                loss = loss_of(model, batch.to(device)) / passes
            loss.backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(model.parameters(), optim.clip or float("inf"))
        optimizer.param_groups[0]["lr"] = learning_rate(optim, done, config.steps)
        optimizer.step()
        optimizer.zero_grad()
        return sum(loss.item() for loss in losses)

    return step
