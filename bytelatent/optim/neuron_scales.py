"""NorMuon (https://arxiv.org/abs/2510.05491): evens out an orthogonal update among the neurons."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from bytelatent.optim.updater import UpdaterSetup
from bytelatent.optim.whole_matrices import Matrix


class NeuronScales:
    """Keeps a running mean square for each entry along a matrix's longer side.

    Only a matrix's owner sees its whole update, and the owner depends on the layout. So every rank
    keeps all means, which are few, and a checkpoint has them whole.
    """

    def __init__(self, matrices: Sequence[Matrix], beta: float, setup: UpdaterSetup) -> None:
        self._beta = beta
        self._is_distributed = setup.is_distributed
        self._shapes: dict[str, tuple[int, int]] = {}  # matrices in the stack, and neurons in each
        for matrix in sorted(matrices, key=lambda each: (each.name, _place_in_stack(each).stop)):
            self._shapes[matrix.name] = (_place_in_stack(matrix).stop, max(matrix.shape[-2:]))
        size = sum(map(math.prod, self._shapes.values()))
        self._means = torch.zeros(size, device=setup.device)
        self._next_means = torch.zeros(size, device=setup.device)
        self._stored, self._next = self._by_name(self._means), self._by_name(self._next_means)

    def tensors(self) -> dict[str, Tensor]:
        return {f"{name}.neuron_exp_avg_sq": means for name, means in self._stored.items()}

    def evened(self, matrix: Matrix, update: Tensor) -> Tensor:
        """On the owner. The result has the norm of an exactly orthogonal matrix of its shape."""
        rows, columns = update.shape[-2:]
        across = -1 if rows >= columns else -2
        lengths = torch.linalg.vector_norm(update, dim=across, keepdim=True, dtype=torch.float32)
        squares = lengths.square() / min(rows, columns)  # [..., rows, 1] or [..., 1, columns]

        place = _place_in_stack(matrix)
        old = self._stored[matrix.name][place].view(squares.shape)
        means = self._next[matrix.name][place].view(squares.shape)
        torch.lerp(old, squares, 1 - self._beta, out=means)

        scales = means.clamp(min=1e-10).rsqrt()
        norm = torch.linalg.vector_norm(lengths * scales, dim=(-2, -1), keepdim=True)
        scales *= min(rows, columns) ** 0.5 / norm.clamp(min=1e-10)
        return update * scales.to(update.dtype)

    def end_update(self, is_refused: Tensor) -> None:
        """Collective. Each rank has filled in the means of the matrices that it owns."""
        if self._is_distributed:
            dist.all_reduce(self._next_means)
        torch.where(is_refused, self._means, self._next_means, out=self._means)
        self._next_means.zero_()

    def _by_name(self, flat: Tensor) -> dict[str, Tensor]:
        pieces = flat.split([math.prod(shape) for shape in self._shapes.values()])
        shapes = self._shapes.items()
        return {
            name: piece.view(shape) for (name, shape), piece in zip(shapes, pieces, strict=True)
        }


def _place_in_stack(matrix: Matrix) -> slice:
    if matrix.first_in_stack is None:
        return slice(0, 1)
    return slice(matrix.first_in_stack, matrix.first_in_stack + matrix.shape[0])
