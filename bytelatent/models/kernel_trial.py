"""Compares a Triton kernel of ours with the plain form of its operation, on the GPU at hand."""

import logging
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from bytelatent.core.gpus import is_emulated

logger = logging.getLogger(__name__)

_TIMINGS = 5
# Of the difference's norm over the result's. TF32 and bf16 round far more coarsely than fp32.
_MOST_ERROR_IN_FP32, _MOST_ERROR_OTHERWISE = 1e-4, 1e-2


def passes_trial(name: str, kernel: Callable[[], Tensor], plain: Callable[[], Tensor]) -> bool:
    """Whether `kernel` runs, gives what `plain` gives, and is no slower. If not, the log says why.

    It waits for the device, so a caller asks once and remembers the answer.
    """
    objection = _objection(kernel, plain)
    if objection:
        logger.warning("The Triton kernel for %s %s. Using the plain form.", name, objection)
    return objection is None


def _objection(kernel: Callable[[], Tensor], plain: Callable[[], Tensor]) -> str | None:
    try:
        found = kernel()
    except Exception as error:  # Triton, its C compiler or a feature of the GPU may be missing.
        return f"does not run here ({type(error).__name__}: {error})"
    if is_emulated():  # There are neither values nor timings to compare.
        return None
    if _differs(found, plain()):
        return "gives other values than torch"
    if torch.are_deterministic_algorithms_enabled():  # A resume must make the same choice.
        return None
    ours, theirs = _milliseconds(kernel), _milliseconds(plain)
    return f"is slower ({ours:.3g} ms against {theirs:.3g})" if ours > theirs else None


def _differs(found: Tensor, expected: Tensor) -> bool:
    is_precise = expected.dtype == torch.float32 and not torch.backends.cuda.matmul.allow_tf32
    tolerance = _MOST_ERROR_IN_FP32 if is_precise else _MOST_ERROR_OTHERWISE
    error = (found - expected).norm(dtype=torch.float32)
    return bool(error.isnan() | (error > tolerance * expected.norm(dtype=torch.float32)))


def _milliseconds(work: Callable[[], object]) -> float:
    """The least of several runs, with any time for which the device waits for the host."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMINGS + 1)]
    marks[0].record()
    for mark in marks[1:]:
        work()
        mark.record()
    marks[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(marks))
