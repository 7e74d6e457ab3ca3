import gc
from contextlib import ExitStack

import pytest
import torch

from bytelatent.emulation import events
from bytelatent.emulation.peers import as_rank
from bytelatent.emulation.values import ComputingOnTheHost


class EmulatedGpu:
    watch = staticmethod(events.watch)

    def __init__(self, stack):
        self._stack = stack

    def join(self, ranks=8, rank=0):
        """Makes this process one rank of a job, until the test ends."""
        self._stack.enter_context(as_rank(rank, ranks))

    def computing(self, floats=True):
        """Within it, the CPU computes the values of small eager operations."""
        return ComputingOnTheHost(floats)


@pytest.fixture
def gpu():
    with ExitStack() as stack:
        yield EmulatedGpu(stack)
    torch.compiler.reset()
    gc.collect()
