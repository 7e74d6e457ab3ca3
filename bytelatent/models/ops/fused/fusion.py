"""Which fused forms a module may use. The default is none, which leaves the plain model."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

# The stream, a branch to add to it or None, the gain, epsilon -> the new stream, and its norm.
AddAndNorm = Callable[[Tensor, Tensor | None, Tensor, float], tuple[Tensor, Tensor]]
# Queries, keys and values side by side, cos, sin, the number of query heads -> the three.
SplitAndRotate = Callable[[Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor, Tensor]]
# The gate's and the up projection's outputs side by side -> silu(gate) * up.
SwiGlu = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Fusion:
    """The three kernels are written in Triton, which only a CUDA build of torch brings along.
    Each is None where it is not in use."""

    joins_projections: bool = False
    """One matmul serves the projections that read the same input."""
    add_and_norm: AddAndNorm | None = None
    split_and_rotate: SplitAndRotate | None = None
    swiglu: SwiGlu | None = None
