"""Collectives that autograd and torch.compile see through.

Each one's backward pass is its true adjoint. So the loss is the sum of all ranks' losses, and a
parameter that several ranks hold has the sum of their gradients: one rule for every layout.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

_ADJOINTS = {"gather": "scatter", "scatter": "gather", "sum": "sum", "swap": "swap"}


@dataclass(frozen=True)
class Group:
    """Ranks that share some work. The default is one rank, for which every method does nothing."""

    rank: int = 0
    size: int = 1
    name: str = ""
    """Of torch's process group."""

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> Self:
        return cls(group.rank(), group.size(), group.group_name)

    def span(self, count: int) -> slice:
        """This rank's share of so many things, as DTensor cuts them: the last ranks get fewer."""
        each = -(-count // self.size)
        return slice(min(self.rank * each, count), min((self.rank + 1) * each, count))

    def own(self, x: Tensor, dim: int = 0) -> Tensor:
        if self.size == 1:
            return x
        span = self.span(x.shape[dim])
        return x.narrow(dim, span.start, span.stop - span.start)

    def gather(self, x: Tensor, dim: int = 0, count: int | None = None) -> Tensor:
        """Undoes `own`. Shares of unequal size need the `count` that they add up to."""
        if self.size == 1:
            return x
        if count is None or count % self.size == 0:
            # This and `own_of_sum` are spelt as the compiler's asynchronous TP looks for them.
            return torch.cat(self._run("gather", x).chunk(self.size), dim)
        missing = -(-count // self.size) - x.shape[dim]
        padded = F.pad(x.movedim(dim, -1), (0, missing)).movedim(-1, dim)
        return self.gather(padded, dim).narrow(dim, 0, count)

    def sum(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else self._run("sum", x)

    def own_of_sum(self, x: Tensor, dim: int) -> Tensor:
        return x if self.size == 1 else self._run("scatter", torch.cat(x.chunk(self.size, dim)))

    def swap(self, x: Tensor, split: int, join: int) -> Tensor:
        """From a share of the dimension `join` to all of it, and to a share of `split`."""
        if self.size == 1:
            return x
        return torch.cat(self._run("swap", self._by_rank(x, split)).unbind(), join)

    def exchange(self, x: Tensor, outgoing: list[int], incoming: list[int]) -> Tensor:
        """Sends so many rows to each rank in turn, and returns those that they have sent."""
        return _Exchange.apply(x, outgoing, incoming, self.name)

    def _by_rank(self, x: Tensor, dim: int) -> Tensor:
        return x.unflatten(dim, (self.size, -1)).movedim(dim, 0)

    def _run(self, kind: str, x: Tensor) -> Tensor:
        return _Collective.apply(x, kind, self.size, self.name)


ALONE = Group()


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str, size: int, name: str) -> Tensor:
        ctx.adjoint = _ADJOINTS[kind], size, name
        return _communicate(x, kind, size, name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _communicate(gradient, *ctx.adjoint), None, None, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, outgoing: list[int], incoming: list[int], name: str) -> Tensor:
        ctx.adjoint, operations = (incoming, outgoing, name), torch.ops._c10d_functional
        pending = operations.all_to_all_single(x.contiguous(), incoming, outgoing, name)
        return operations.wait_tensor(pending)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(gradient, *ctx.adjoint), None, None, None


def _communicate(x: Tensor, kind: str, size: int, name: str) -> Tensor:
    """Waits here: a compiled block that is handed a pending tensor loses its gradient."""
    operations, x = torch.ops._c10d_functional, x.contiguous()
    if kind == "gather":
        pending = operations.all_gather_into_tensor(x, size, name)
    elif kind == "scatter":
        pending = operations.reduce_scatter_tensor(x, "sum", size, name)
    elif kind == "sum":
        pending = operations.all_reduce(x, "sum", name)
    else:
        pending = operations.all_to_all_single(x, [1] * size, [1] * size, name)
    return operations.wait_tensor(pending)
