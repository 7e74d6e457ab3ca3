"""Traces and memory records of chosen steps."""

from pathlib import Path

import torch
from torch.profiler import profile

from bytelatent.core.files import Row, write_rows
from bytelatent.parallel.device import peak_memory_bytes
from bytelatent.train.loop import Callback, Loop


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
        self._profiler = profile(record_shapes=True, acc_events=True)
        self._profiler.start()

    def _finish(self, loop: Loop, name: str) -> None:
        self._profiler.stop()
        self._profiler.export_chrome_trace(str(self._folder / f"trace-{name}.json.gz"))

    def close(self) -> None:
        if self._first is not None:  # only one profiler can run in a process
            self._first = None
            self._profiler.stop()


class MemoryRecord(_Recording):
    """The peak after each step, and on a GPU the allocator's history too."""

    def _start(self, loop: Loop) -> None:
        self._peaks: list[Row] = []
        if loop.world.device.type == "cuda":
            torch.cuda.memory._record_memory_history(max_entries=100_000)

    def after_step(self, loop: Loop) -> None:
        if self._first is not None:
            self._peaks.append(
                {"step": loop.step, "peak_bytes": peak_memory_bytes(loop.world.device)}
            )
        super().after_step(loop)

    def _finish(self, loop: Loop, name: str) -> None:
        write_rows(self._folder / f"memory-{name}.jsonl", self._peaks)
        if loop.world.device.type == "cuda":
            torch.cuda.memory._dump_snapshot(str(self._folder / f"memory-{name}.pickle"))
            torch.cuda.memory._record_memory_history(enabled=None)
