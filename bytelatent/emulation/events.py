"""What a program asks of the emulated GPU, as the stub logs it."""

import ctypes
import re
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch._dynamo.utils import counters

# An attention kernel -> what its launches are called. SDPA's math kernel is a chain of ordinary
# ones, and is known by its softmax, which looks for rows that are wholly masked.
_ATTENTION = {
    "cudnn": re.compile("^cudnn_attention"),
    "flash": re.compile("flash_(fwd|bwd)"),
    "efficient": re.compile("fmha_cutlass"),
    "flex": re.compile("^triton_.*flex_(attention|decoding)"),
    "math": re.compile("isneginf|safe_softmax"),
}
_TORCH = str(Path(torch.__file__).parent)


class Event(NamedTuple):
    kind: str
    """kernel, matmul, copy, memset, collective, sync, plan, load (of a kernel) or pin."""
    name: str
    amount: int
    """FLOPs for a matmul. Bytes for a copy, a memset, a collective or a pin."""

    @property
    def is_launch(self) -> bool:
        """NCCL's kernels are counted apart."""
        return self.kind in ("kernel", "matmul", "copy", "memset")


@dataclass
class Activity:
    """All that happened within one `watch`."""

    events: list[Event] = field(default_factory=list)
    sync_sites: Counter[str] = field(default_factory=Counter)
    """The lines, as file:number, at which an operation of torch's waited for the device."""
    compilations: int = 0
    """Graphs that torch.compile made."""

    def of_kind(self, kind: str) -> list[Event]:
        return [event for event in self.events if event.kind == kind]

    @property
    def launches(self) -> int:
        return sum(event.is_launch for event in self.events)

    @property
    def host_syncs(self) -> int:
        return len(self.of_kind("sync"))

    @property
    def cudnn_plans(self) -> int:
        return len(self.of_kind("plan"))

    @property
    def matmuls(self) -> list[Event]:
        """cuBLAS's, named like "1x512x64x128 bf16 to fp32": the batch, m, n and k. The name ends
        in "unaligned" if an operand's stride rules out the fast kernels."""
        return self.of_kind("matmul")

    @property
    def collectives(self) -> list[Event]:
        return self.of_kind("collective")

    @property
    def attention(self) -> Counter[str]:
        """Launches of cudnn, flash, efficient, flex and math."""
        names = [event.name for event in self.of_kind("kernel")]
        return Counter(
            kernel for name in names for kernel, marks in _ATTENTION.items() if marks.search(name)
        )


@cache
def _stub() -> ctypes.CDLL:
    stub = ctypes.CDLL("libcuda.so.1")
    stub.emulator_take_log.restype = ctypes.c_char_p
    return stub


def allow_overcommit() -> None:
    """From now on memory never runs out, so a run that does not fit still shows its peak."""
    _stub().emulator_allow_overcommit()


def take_events() -> list[Event]:
    """Those since the last call."""
    rows = (line.split("\t") for line in _stub().emulator_take_log().decode().splitlines())
    return [Event(kind, name, int(amount)) for kind, name, amount in rows]


@contextmanager
def logging_events() -> Iterator[None]:
    take_events()
    _stub().emulator_set_logging(True)
    try:
        yield
    finally:
        _stub().emulator_set_logging(False)


@contextmanager
def watch() -> Iterator[Activity]:
    """The activity is complete once the block has ended."""
    activity = Activity()
    graphs_before = counters["stats"]["unique_graphs"]
    with logging_events(), _noting_sync_sites(activity.sync_sites):
        yield activity
    activity.events = take_events()
    activity.compilations = counters["stats"]["unique_graphs"] - graphs_before


@contextmanager
def _noting_sync_sites(sites: Counter[str]) -> Iterator[None]:
    show_warning = warnings.showwarning

    def note_site(message: Warning | str, *where: object, **more: object) -> None:
        if "called a synchronizing" not in str(message):
            show_warning(message, *where, **more)  # type: ignore[arg-type]
            return
        outside = (_TORCH, str(Path(__file__).parent), warnings.__file__)
        frames = [f for f in traceback.extract_stack() if not f.filename.startswith(outside)]
        sites[f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "a backward pass"] += 1

    with warnings.catch_warnings():
        warnings.filterwarnings("always", ".*called a synchronizing")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.showwarning = note_site
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
