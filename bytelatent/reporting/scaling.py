"""Fits the loss against a model's size and its training tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np

from bytelatent.core.errors import UserError

_FEWEST_SIZES = 3
_LARGEST_EXPONENT, _GRID, _ZOOMS = 1.5, 31, 4


@dataclass(frozen=True)
class ScalingLaw:
    """loss = floor + a / parameters^alpha + b / tokens^beta, as in Hoffmann et al. (2022)."""

    floor: float
    a: float
    alpha: float
    b: float
    beta: float
    error: float
    """The root mean square of what the fit leaves."""

    def __call__(self, parameters: float, tokens: float | None = None) -> float:
        if self.b and tokens is None:
            raise UserError("This law has a term for the tokens. Give their number too.")
        return self.floor + self.a / parameters**self.alpha + self.b / (tokens or 1) ** self.beta

    def __str__(self) -> str:
        terms = [f"{self.floor:.3g}"] * bool(self.floor) + [f"{self.a:.3g} / N^{self.alpha:.3f}"]
        return " + ".join(terms + [f"{self.b:.3g} / D^{self.beta:.3f}"] * bool(self.b))


def fit_scaling_law(losses: Mapping[tuple[int, int], float]) -> ScalingLaw | None:
    """From (parameters, tokens) -> loss. It fits fewer numbers than there are points, and so may
    leave out the tokens' term, and then the floor. None if larger models are no better."""
    if len({size for size, _ in losses}) < _FEWEST_SIZES:
        return None
    budgets = len({tokens for _, tokens in losses})
    has_tokens = budgets >= _FEWEST_SIZES and len(losses) > max(5, budgets)
    if not has_tokens:  # each size's best
        best_last = sorted(losses, key=losses.__getitem__, reverse=True)
        losses = {point: losses[point] for point in {each[0]: each for each in best_last}.values()}
    scales = np.array(list(losses), dtype=float)[:, : 1 + has_tokens]
    values, units = np.array(list(losses.values())), scales.min(0)
    choices = [True, False] if len(losses) > _FEWEST_SIZES else [False]
    fits = [_fit(scales / units, values, has_floor) for has_floor in choices]
    error, exponents, (floor, *factors) = min(fits, key=lambda fit: fit[0])
    if error == np.inf:
        return None
    terms = [
        (float(c * unit**e), float(e)) for c, unit, e in zip(factors, units, exponents, strict=True)
    ]
    (a, alpha), (b, beta) = [*terms, (0.0, 0.0)][:2]
    return ScalingLaw(float(floor), a, alpha, b, beta, error)


def _fit(
    scales: np.ndarray, values: np.ndarray, has_floor: bool
) -> tuple[float, tuple[float, ...], list[float]]:
    """For given exponents the fit is linear, so only they are searched, on ever finer grids."""

    def with_exponents(
        exponents: tuple[float, ...],
    ) -> tuple[float, tuple[float, ...], list[float]]:
        columns = np.column_stack([np.full(len(values), has_floor), scales ** -np.array(exponents)])
        factors = np.linalg.lstsq(columns, values, rcond=None)[0]
        error = float(np.mean((columns @ factors - values) ** 2)) ** 0.5
        is_a_law = min(exponents) > 0 and factors[0] >= -1e-12 and min(factors[1:]) > 0
        return error if is_a_law else np.inf, exponents, [factors[0] * has_floor, *factors[1:]]

    reach = _LARGEST_EXPONENT / 2
    best = with_exponents((reach,) * scales.shape[1])
    for _ in range(_ZOOMS):
        axes = (np.linspace(centre - reach, centre + reach, _GRID) for centre in best[1])
        best = min(map(with_exponents, product(*axes)), key=lambda fit: fit[0])
        reach /= _GRID // 4
    return best if best[0] < values.std() else (np.inf, *best[1:])
