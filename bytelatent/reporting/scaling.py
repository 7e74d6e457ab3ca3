"""Fits the loss against a model's size and its training tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from bytelatent.core.errors import UserError

_FEWEST_SIZES = 3
_RESAMPLES = 200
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
    resamples: Sequence["ScalingLaw"] = field(default=(), repr=False, compare=False)
    """Fits to its own values with noise of that size added, whose spread gives the intervals."""

    def __call__(self, parameters: float, tokens: float | None = None) -> float:
        if self.b and tokens is None:
            raise UserError("This law has a term for the tokens. Give their number too.")
        return self.floor + self.a / parameters**self.alpha + self.b / (tokens or 1) ** self.beta

    def interval(self, parameters: float, tokens: float | None = None) -> tuple[float, float]:
        """Where a run of that size ends with 90% confidence, if the law's form holds there."""
        laws = self.resamples or [self]
        noise = self.error * np.random.default_rng(0).standard_normal(len(laws))
        return _middle_90_percent(np.array([law(parameters, tokens) for law in laws]) + noise)

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """Of the floor and the exponents, with 90% confidence."""
        names, laws = ["floor", "alpha", "beta"][: 3 if self.b else 2], self.resamples or [self]
        return {name: _middle_90_percent([getattr(law, name) for law in laws]) for name in names}

    def __str__(self) -> str:
        terms = [f"{self.floor:.3g}"] * bool(self.floor) + [f"{self.a:.3g} / N^{self.alpha:.3f}"]
        return " + ".join(terms + [f"{self.b:.3g} / D^{self.beta:.3f}"] * bool(self.b))


def fit_scaling_law(losses: Mapping[tuple[int, int], float]) -> ScalingLaw | None:
    """From (parameters, tokens) -> loss. It fits fewer numbers than there are points, and so may
    leave out the tokens' term, and then the floor. None if larger models are no better."""
    if len({size for size, _ in losses}) < _FEWEST_SIZES:
        return None
    has_tokens = _tells_tokens_from_size(list(losses))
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
    law = _in_units(units, exponents, [floor, *factors], error)
    fitted = np.array([law(*point) for point in scales])
    resamples = _resample(scales / units, fitted, error, exponents, choices)
    return replace(law, resamples=[_in_units(units, *each, error) for each in resamples])


def _tells_tokens_from_size(points: Sequence[tuple[int, int]]) -> bool:
    """It cannot if the tokens follow from the size, as they do at one ratio or one budget."""
    if len(points) <= 5 or len({tokens for _, tokens in points}) < _FEWEST_SIZES:
        return False
    sizes, tokens = np.log(np.array(points, dtype=float)).T
    return bool((tokens - np.polyval(np.polyfit(sizes, tokens, 1), sizes)).std() > 0.05)


def _in_units(
    units: np.ndarray, exponents: Sequence[float], factors: Sequence[float], error: float
) -> ScalingLaw:
    """From a fit to scales that were divided by `units`. The first factor is the floor."""
    terms = [
        (float(factor * unit**exponent), float(exponent))
        for factor, unit, exponent in zip(factors[1:], units, exponents, strict=True)
    ]
    (a, alpha), (b, beta) = [*terms, (0.0, 0.0)][:2]
    return ScalingLaw(float(factors[0]), a, alpha, b, beta, error)


def _resample(
    scales: np.ndarray,
    fitted: np.ndarray,
    error: float,
    exponents: Sequence[float],
    floor_choices: Sequence[bool],
) -> list[tuple[list[float], list[float]]]:
    """A parametric bootstrap. Returns each resample's exponents and factors.

    Few points tell the noise's size only roughly, so each resample draws its own.
    """
    points, terms = scales.shape
    random = np.random.default_rng(0)
    freedom = max(1, points - 2 * terms - any(floor_choices))
    deviations = error * np.sqrt(points / random.chisquare(freedom, _RESAMPLES))
    values = fitted[:, None] + deviations * random.standard_normal((points, _RESAMPLES))

    # The grid is finest around the fit's own exponents.
    offsets = np.geomspace(1e-4, _LARGEST_EXPONENT, 40)
    axes = [centre + np.array([0, *offsets, *-offsets]) for centre in exponents]
    grid = np.array(list(product(*(axis[axis > 0] for axis in axes))))  # [grid, terms]
    powers = scales ** -grid[:, None, :]  # [grid, points, terms]
    floors = [np.full((len(grid), points, 1), float(choice)) for choice in floor_choices]
    columns = np.concatenate([np.concatenate([floor, powers], axis=2) for floor in floors])

    factors = np.linalg.pinv(columns) @ values  # [candidates, 1 + terms, resamples]
    explained = (factors * (columns.transpose(0, 2, 1) @ values)).sum(1)
    is_a_law = (factors[:, 0] >= -1e-12) & (factors[:, 1:] > 0).all(1)
    best = np.where(is_a_law, explained, -np.inf).argmax(0)
    return [
        (grid[candidate % len(grid)].tolist(), factors[candidate, :, number].tolist())
        for number, candidate in enumerate(best)
        if is_a_law[candidate, number]
    ]


def _middle_90_percent(values: ArrayLike) -> tuple[float, float]:
    low, high = np.quantile(np.asarray(values, dtype=float), [0.05, 0.95])
    return float(low), float(high)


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
