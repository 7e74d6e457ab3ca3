"""The Newton-Schulz iteration, which takes singular values to about 1 by matmuls alone."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, reduce

import numpy as np
import torch
from torch import Tensor

from bytelatent.optim.config import MuonConfig

# An iteration maps each singular value s to a * s + b * s**3 + c * s**5.
Quintic = tuple[float, float, float]

# Jordan's coefficients trade exactness for a steep rise at 0.
_JORDAN: Quintic = (3.4445, -4.775, 2.0315)
# Polar Express (https://arxiv.org/abs/2505.16932), for singular values from 0.001 on.
_POLAR_EXPRESS: list[Quintic] = [
    (8.1565545, -22.4832929, 15.8787699),
    (4.0429299, -2.8089175, 0.5000178),
    (3.8916678, -2.7724842, 0.5060648),
    (3.2857537, -2.3681295, 0.4644902),
    (2.3465413, -1.7097828, 0.4232355),
]
# Near 1, this one converges fastest.
_CONVERGING: Quintic = (15 / 8, -10 / 8, 3 / 8)
# Each iteration magnifies the Gram matrix's rounding errors, and fp32 bears only so many.
_MOST_ITERATIONS_ON_THE_GRAM = 3


def orthogonalized(matrices: Tensor, iterations: int, coefficients: str = "jordan") -> Tensor:
    """[..., rows, columns]."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalized(matrices.mT, iterations, coefficients).mT
    x = matrices.reshape(-1, *matrices.shape[-2:])
    norms = x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    quintics = [_JORDAN] * iterations
    if coefficients == "polar_express":
        quintics, largest = _polar_express(iterations)
        norms = norms / largest
    is_wide = x.shape[2] >= 2 * x.shape[1]
    if is_wide and x.dtype == torch.float32 and iterations <= _MOST_ITERATIONS_ON_THE_GRAM:
        return (_product_of_polynomials(x @ x.mT / norms**2, quintics) / norms @ x).view(
            matrices.shape
        )
    x = x / norms
    for a, b, c in quintics:
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x.view(matrices.shape)


def _product_of_polynomials(gram: Tensor, quintics: Sequence[Quintic]) -> Tensor:
    """The square matrix by which all iterations together multiply x, from x @ x.T alone.

    A wide matrix then takes part in two products, rather than in two for each iteration.
    """
    polynomials: list[Tensor] = []
    for a, b, c in quintics:
        if polynomials:
            gram = polynomials[-1] @ gram @ polynomials[-1]
        polynomials.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        polynomials[-1].diagonal(dim1=1, dim2=2).add_(a)
    return reduce(torch.matmul, reversed(polynomials))


@cache
def _polar_express(iterations: int) -> tuple[list[Quintic], float]:
    """The quintics, and the largest singular value that the first of them is made for.

    With fewer than five, the first ones are left out, and with them the smallest singular values.
    """
    skipped = max(0, len(_POLAR_EXPRESS) - iterations)
    values = np.linspace(0, 1 / 1.01, 10_001)  # The margin is for rounding.
    for a, b, c in _POLAR_EXPRESS[:skipped]:
        values = a * values + b * values**3 + c * values**5
    quintics = [*_POLAR_EXPRESS[skipped:], *[_CONVERGING] * iterations][:iterations]
    return quintics, float(values.max())


def all_orthogonalized(matrices: Sequence[Tensor], config: MuonConfig) -> list[Tensor]:
    """Those of one shape go through the iteration together, which saves launches."""
    numbers_by_shape = defaultdict(list)
    for number, matrix in enumerate(matrices):
        numbers_by_shape[matrix.shape].append(number)
    results: dict[int, Tensor] = {}
    for numbers in numbers_by_shape.values():
        batch = torch.stack([matrices[number] for number in numbers])
        batch = orthogonalized(batch, config.iterations, config.coefficients)
        results.update(zip(numbers, batch, strict=True))
    return [results[number] for number in range(len(matrices))]
