"""The recurrence h[t] = a[t] * h[t - 1] + b[t], in a number of steps that grows as log(length).

It is the prefix scan of Blelloch (https://www.cs.cmu.edu/~guyb/papers/Ble93.pdf). To torch.compile
it is one operation, so the time to compile does not grow with the length.
"""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("bytelatent::linear_scan", mutates_args=())
def linear_scan(a: Tensor, b: Tensor) -> Tensor:
    """[time, ...] twice -> h, which is 0 before the first step. `a` may broadcast to `b`."""
    h = b.clone(memory_format=torch.contiguous_format)
    _scan_in_place(a, h)
    return h


def _scan_in_place(a: Tensor, h: Tensor) -> None:
    """Joins each pair of steps into one, scans those, and then fills in the steps between."""
    if len(h) < 2:
        return
    firsts, seconds = slice(0, -1, 2), slice(1, None, 2)
    h[seconds].addcmul_(a[seconds], h[firsts])
    _scan_in_place(a[seconds] * a[firsts], h[seconds])
    h[2::2].addcmul_(a[2::2], h[1:-1:2])


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)


def _backward(ctx: Any, h_grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient obeys the same recurrence, backwards in time."""
    a, h = ctx.saved_tensors
    b_grad = linear_scan(a.roll(-1, 0).flip(0), h_grad.flip(0)).flip(0)
    later_a_grad = (b_grad[1:] * h[:-1]).sum_to_size(a[1:].shape)
    return torch.cat([torch.zeros_like(a[:1]), later_a_grad]), b_grad


linear_scan.register_fake(lambda a, b: b.new_empty(b.shape))
linear_scan.register_autograd(_backward, setup_context=_save)
