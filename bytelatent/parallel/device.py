"""Settings and limits of the device that a rank computes on."""

import os
import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import psutil
import torch

from bytelatent.models.ops.products import linear
from bytelatent.parallel.config import DistributedConfig
from bytelatent.parallel.giving_way import give_way_when_busy
from bytelatent.system.gpus import gpu_named
from bytelatent.system.host import forget_resident_peak, keep_freed_memory, peak_resident_bytes

# Any real device is at its full speed by this size, and on the emulated one no size takes time.
_LARGEST_TIMED_MATMUL = 16_384


@contextmanager
def kernel_settings(config: DistributedConfig, device: torch.device) -> Iterator[None]:
    """Sets torch's switches for a run, and puts them back. The allocators stay as tuned here."""
    tf32 = torch.backends.cuda.matmul.allow_tf32
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    torch.backends.cuda.matmul.allow_tf32 = config.matmul_allow_tf32
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if device.type == "cpu":
        keep_freed_memory()
        if torch.get_num_threads() > 1:
            give_way_when_busy()
    elif not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        # Blocks then grow in place, so sizes that vary leave no gaps.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = tf32
        if config.deterministic:
            torch.use_deterministic_algorithms(was_deterministic)


@contextmanager
def one_thread() -> Iterator[None]:
    """A CPU's sums are rounded by how they are shared among threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} thread(s)"


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return peak_resident_bytes()


def forget_peak_memory(device: torch.device) -> None:
    if device.type != "cuda":
        forget_resident_peak()
    elif torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats(device)


def free_memory_bytes(device: torch.device) -> int:
    """This rank's share of it."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The denominator of MFU: the maker's rate where we know it, else the best of a few matmuls."""
    if dtype == torch.bfloat16 and (known := gpu_named(device_name(device))):
        return known.teraflops * 1e12
    return measured_flops(device, dtype)


def measured_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Of ever larger matmuls, until one takes long enough to time."""
    size, seconds, best = 256, 0.0, 0.0
    while seconds < 0.01 and size <= _LARGEST_TIMED_MATMUL:
        seconds = _matmul_seconds(size, device, dtype)
        best, size = max(best, 2 * size**3 / seconds), size + size // 2
    return best


def _matmul_seconds(size: int, device: torch.device, dtype: torch.dtype) -> float:
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    return min(timeit.repeat(lambda: linear(matrix, matrix)[0, 0].item(), repeat=3, number=1))
