"""What one training update asks of the emulated GPU. These are counts, and never timings."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch

from bytelatent.emulation.events import watch
from bytelatent.emulation.traffic import measure_traffic

# The first update compiles, and the second is the first that finds the allocator and FSDP settled.
WARMUP_UPDATES = 2


@dataclass(frozen=True)
class Counts:
    peak_bytes: int
    """The most that tensors took at once, without CUDA's, NCCL's and the allocator's own."""
    matmul_flops: int
    """Of cuBLAS's matmuls, which leaves out attention and the experts' grouped matmuls."""
    other_bytes: int
    """Read and written by all kernels but those of cuBLAS, attention and NCCL."""
    launches: int
    """Kernels, copies and memsets, without NCCL's."""
    collective_bytes: int
    host_syncs: int
    compilations: int
    """Graphs compiled in the update. A steady one compiles none."""
    attention: dict[str, int]
    """Launches of each attention kernel."""
    sync_sites: dict[str, int]
    bytes_by_collective: dict[str, int]
    bytes_by_kernel: dict[str, int]
    """`other_bytes`, the largest share first."""


def count_update(update: Callable[[], object]) -> Counts:
    """Makes two updates, which must be alike. Finding who moves which bytes changes how torch
    dispatches, so that is left to the second."""
    torch.cuda.reset_peak_memory_stats()
    with watch() as activity:
        update()
    peak_bytes = torch.cuda.max_memory_allocated()
    traffic = measure_traffic(update)

    collectives: Counter[str] = Counter()
    for event in activity.collectives:
        collectives[event.name] += event.amount
    return Counts(
        peak_bytes=peak_bytes,
        matmul_flops=sum(event.amount for event in activity.matmuls),
        other_bytes=traffic.moved.total(),
        launches=activity.launches,
        collective_bytes=collectives.total(),
        host_syncs=activity.host_syncs,
        compilations=activity.compilations,
        attention=dict(activity.attention),
        sync_sites=dict(activity.sync_sites),
        bytes_by_collective=dict(collectives),
        bytes_by_kernel=dict(traffic.moved.most_common()),
    )
