"""Finds the races between CUDA streams that only a real GPU would suffer.

Each stream has a vector clock, which events carry to other streams. Two operations race if they
touch the same bytes, one writes, and neither is ordered before the other. The addresses are the
real allocator's, so memory that is reused too early shows as a race too.
"""

from collections import Counter, defaultdict
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves

from bytelatent.emulation.dispatch import LeafOperations, arguments_by_name, is_written

_TOUCH_NOTHING = ("empty", "new_empty", "set_", "is_pinned", "_unsafe_view")


class Access(NamedTuple):
    operation: str
    start: int
    end: int
    writes: bool
    time: int


class RaceDetector(LeafOperations):
    def __init__(self):
        super().__init__()
        self.races = []
        self.clocks = defaultdict(Counter)  # stream -> how far it has waited for each stream
        self.accesses = defaultdict(list)  # by stream
        self.overlapped = 0
        """Operations of the default stream that did not have to wait for some earlier copy."""

    def run(self, operation, args, kwargs):
        result = operation(*args, **kwargs)
        name = operation.overloadpacket.__name__
        if operation.is_view or name.startswith(_TOUCH_NOTHING):
            return result
        stream = torch.cuda.current_stream().cuda_stream
        clock = self.clocks[stream]
        clock[stream] += 1
        if stream == 0:
            self.overlapped += any(clock[s] < theirs[s] for s, theirs in self.clocks.items())
        arguments = arguments_by_name(operation, args, kwargs)
        uses = [(arguments.get(a.name), is_written(a)) for a in operation._schema.arguments]
        for value, writes in [*uses, (result, True)]:
            for x in tree_leaves(value):
                if isinstance(x, torch.Tensor) and x.is_cuda and x.numel():
                    last = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
                    span = x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize
                    self._note(stream, Access(name, *span, writes, clock[stream]))
        return result

    def _note(self, stream, access):
        for other, earlier_accesses in self.accesses.items():
            for earlier in reversed(earlier_accesses):
                if earlier.time <= self.clocks[stream][other]:
                    break
                overlap = earlier.start < access.end and access.start < earlier.end
                if overlap and (earlier.writes or access.writes):
                    self.races.append((earlier.operation, access.operation))
        self.accesses[stream].append(access)


@contextmanager
def detecting_races():
    detector = RaceDetector()

    def record(event, stream=None):
        event.clock = detector.clocks[(stream or torch.cuda.current_stream()).cuda_stream].copy()

    def wait(event, stream=None):
        detector.clocks[(stream or torch.cuda.current_stream()).cuda_stream] |= event.clock

    with patch.multiple(torch.cuda.Event, record=record, wait=wait), detector:
        yield detector
