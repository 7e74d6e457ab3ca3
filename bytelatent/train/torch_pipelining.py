"""Adapts `torch.distributed.pipelining`. All that we ask of its private parts is in this file."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import pipelining
from torch.distributed.pipelining import schedules

from bytelatent.parallel.links import Links

SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved_1f1b": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
    "zero_bubble_v": pipelining.ScheduleZBVZeroBubble,
    "dual_pipe_v": pipelining.ScheduleDualPipeV,
}

# Before 2.13, the half of a backward pass that forms the weights' gradients crashes on a custom
# autograd function, adds up the outputs of a node that has several, and may count a path twice.
CAN_SPLIT_BACKWARD = torch.__version__ >= "2.13"


class StaticStage(pipelining.PipelineStage):
    """A stage that is given its shapes and connected links, and so has nothing to negotiate."""

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        """torch 2.11 greets the neighbouring stages. In a V, a rank would then send to itself."""
        return []

    def _warmup_forward_vote(self, *args: Any, **kwargs: Any) -> Tensor:
        """Later versions poll the ranks on whether all know their shapes, and wait for the device
        to read the result, each time that the batch's shape changes. One stands for yes."""
        return torch.ones(1, dtype=torch.int32)

    def _warmup_backward_result(self, *args: Any, **kwargs: Any) -> Tensor:
        return torch.ones(1, dtype=torch.int32)


@contextmanager
def sending_over(links: Links) -> Iterator[None]:
    """Every schedule starts its transfers through this one function, and has no option for it."""
    original = schedules._batch_p2p
    schedules._batch_p2p = lambda p2p_ops, desc=None: links.start(p2p_ops)
    try:
        yield
    finally:
        schedules._batch_p2p = original
