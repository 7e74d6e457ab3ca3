"""Traces and memory records of chosen steps."""

import logging
import re
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import profile

from bytelatent.core.shards import local_shard
from bytelatent.parallel.device import peak_memory_bytes
from bytelatent.system.files import Row, write_json, write_rows
from bytelatent.train.loop import Callback, Loop

logger = logging.getLogger(__name__)

# By the names of operations on a CPU, and of kernels on a GPU. The first that matches counts.
_KINDS = {
    "communication": "nccl|gloo|c10d|wait_tensor|^FSDP::",
    "attention": "attention|attend|flash|fmha|sdpa",
    "matmul": "mm$|gemm|nvjet|cutlass|linear|outer",
    "optimizer": "adam|foreach|multi_tensor",
    "other operations": "",
}
_MOST_OPERATIONS = 15


class _Recording(Callback):
    """Runs over the `steps` steps that follow the first `warmup`."""

    def __init__(self, warmup: int, steps: int, folder: Path) -> None:
        self._steps, self._folder = range(warmup, warmup + steps), folder
        self._first: int | None = None

    def before_step(self, loop: Loop) -> None:
        if self._first is None and loop.step in self._steps:
            self._first = loop.step + 1
            self._start(loop)

    def after_step(self, loop: Loop) -> None:
        if self._first is not None and (loop.step not in self._steps or loop.is_over):
            self._folder.mkdir(exist_ok=True)
            name = f"steps{self._first}-{loop.step}-rank{loop.world.rank}"
            self._first = None
            self._finish(loop, name)

    def _start(self, loop: Loop) -> None:
        raise NotImplementedError

    def _finish(self, loop: Loop, name: str) -> None:
        raise NotImplementedError


class Trace(_Recording):
    def _start(self, loop: Loop) -> None:
        self._profiler = profile(record_shapes=True, profile_memory=True, acc_events=True)
        self._profiler.start()
        self._since = time.perf_counter()

    def _finish(self, loop: Loop, name: str) -> None:
        if on_gpu := loop.world.device.type == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self._since
        self._profiler.stop()
        self._profiler.export_chrome_trace(str(self._folder / f"trace-{name}.json.gz"))
        summary = _summarise(self._profiler.key_averages(), seconds, on_gpu)
        del self._profiler  # which holds every event
        write_json(self._folder / f"summary-{name}.json", summary)
        shares = (f"{kind} {spent / seconds:.0%}" for kind, spent in summary["kinds"].items())
        logger.info("The time of %s: %s", name, ", ".join(shares))

    def close(self) -> None:
        if self._first is not None:  # only one profiler can run in a process
            self._first = None
            self._profiler.stop()


def _summarise(events: Iterable[Any], seconds: float, on_gpu: bool) -> Row:
    """In seconds. Where work overlaps, as communication does, the parts exceed the whole."""
    operations, kinds = Counter[str](), Counter[str]()
    for event in events:
        if not on_gpu:
            operations[event.key] += event.self_cpu_time_total / 1e6
        elif event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            operations[event.key] += event.self_device_time_total / 1e6
    for name, spent in operations.items():
        kinds[next(k for k, words in _KINDS.items() if re.search(words, name, re.I))] += spent
    idle = {"between operations": max(0.0, seconds - kinds.total())}
    return {
        "seconds": seconds,
        "kinds": dict(kinds.most_common()) | idle,
        "operations": dict(operations.most_common(_MOST_OPERATIONS)),
    }


class MemoryRecord(_Recording):
    """What is held after each step, and the peak. On a GPU, the allocator's history too."""

    def _start(self, loop: Loop) -> None:
        self._rows: list[Row] = []
        if loop.world.device.type == "cuda":
            torch.cuda.memory._record_memory_history(max_entries=100_000)

    def after_step(self, loop: Loop) -> None:
        if self._first is not None:
            held = {
                "weights": loop.model.state_dict().values(),
                "gradients": [p.grad for p in loop.model.parameters() if p.grad is not None],
                "optimizer": loop.optimizer.tensors().values(),
            }
            row = {"step": loop.step, "peak_bytes": peak_memory_bytes(loop.world.device)}
            self._rows.append(row | {f"{name}_bytes": _size(each) for name, each in held.items()})
        super().after_step(loop)

    def _finish(self, loop: Loop, name: str) -> None:
        write_rows(self._folder / f"memory-{name}.jsonl", self._rows)
        if loop.world.device.type == "cuda":
            torch.cuda.memory._dump_snapshot(str(self._folder / f"memory-{name}.pickle"))
            torch.cuda.memory._record_memory_history(enabled=None)


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(local_shard(tensor).nbytes for tensor in tensors)
