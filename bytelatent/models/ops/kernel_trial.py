"""Compares a Triton kernel of ours with the plain form of its operation, on the GPU at hand."""

import logging
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from bytelatent.system.gpus import is_emulated

logger = logging.getLogger(__name__)

# One way to compute an operation, on inputs that it already has.
Form = Callable[[], Sequence[Tensor]]

_TIMINGS = 10
# Of the difference's norm over the result's. One rounding to bf16 gives about 0.003.
_LARGEST_ERROR_IN_FP32, _LARGEST_ERROR_IN_BF16_OR_TF32 = 1e-4, 2e-2
# Timings vary by about this much, and a tie should not fall differently when the run resumes.
_SLOWEST_RATIO = 1.05


def find_fault(kernel: Form, plain: Form, is_timed: bool) -> str | None:
    """Why the kernel should give way to the plain form, if it should.

    It waits for the device, so a caller asks once and remembers the answer.
    """
    try:
        found = kernel()
    except Exception as error:  # Triton, its C compiler or a feature of the GPU may be missing.
        logger.debug("A Triton kernel failed.", exc_info=True)
        return f"it does not run here ({type(error).__name__}: {error})"
    if is_emulated():  # There are neither values nor timings to compare.
        return None
    for ours, theirs in zip(found, plain(), strict=True):
        difference = _relative_difference(ours, theirs)
        if not difference <= _tolerance(theirs.dtype):  # A NaN fails too.
            return f"its results differ from the plain form's by {difference:.1%}"
    if is_timed and (ratio := milliseconds(kernel) / milliseconds(plain)) > _SLOWEST_RATIO:
        return f"it takes {ratio:.2f} times as long as the plain form"
    return None


def _relative_difference(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def _tolerance(dtype: torch.dtype) -> float:
    is_precise = dtype == torch.float32 and not torch.backends.cuda.matmul.allow_tf32
    return _LARGEST_ERROR_IN_FP32 if is_precise else _LARGEST_ERROR_IN_BF16_OR_TF32


def milliseconds(work: Callable[[], object], runs: int = _TIMINGS) -> float:
    """The least of several runs, with any time for which the device waits for the host."""
    # The runs are queued without a wait between them, as a step's kernels are.
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(runs + 1)]
    marks[0].record()
    for mark in marks[1:]:
        work()
        mark.record()
    marks[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(marks))
