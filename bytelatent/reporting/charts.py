"""The geometry of a line chart, which the page's template draws as SVG.

Every run ends with a report, so its dozens of charts must take milliseconds and stay small.
"""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

MOST_POINTS = 300
GREY = "#a9b1bd"
_PALETTE = ("#2f6fde", "#e8710a", "#1e9e62", "#d6336c", "#8256d0", "#0c9fb3", "#a9821a", "#6b4f2a")


def colour(number: int) -> str:
    return _PALETTE[number] if number < len(_PALETTE) else f"hsl({number * 137.5:.0f} 55% 50%)"


def shade(number: int, count: int) -> str:
    """For things that have an order, such as layers."""
    return f"hsl({265 - 235 * number / max(1, count - 1):.0f} 70% 46%)"


def short(value: object) -> str:
    """A number in few characters. Anything else as YAML would spell it."""
    if isinstance(value, bool) or value is None:
        return {True: "true", False: "false", None: "null"}[value]
    if not isinstance(value, int | float):
        return str(value)
    for size, suffix in ((1e15, None), (1e12, "T"), (1e9, "B"), (1e6, "M"), (1e4, "k")):
        if abs(value) >= size and suffix:
            return f"{value / (1e3 if suffix == 'k' else size):.3g}{suffix}"
        if abs(value) >= size:
            break
    return f"{value:.4g}".replace("e+", "e").replace("e-0", "e-")


class Point(NamedTuple):
    x: float
    y: float
    error: float = 0.0


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    points: Sequence[Point]
    style: Literal["line", "marked", "marks", "dashed", "faint"] = "line"
    band: Sequence[tuple[float, float, float]] = ()
    """At each x, the lowest and the highest y of the curves whose mean this is."""

    @classmethod
    def of(
        cls,
        name: str,
        colour: str,
        pairs: Iterable[tuple[float | None, float | None]],
        most_points: int = MOST_POINTS,
    ) -> "Series":
        """A long one becomes the means of neighbouring points."""
        points = [(x, y) for x, y in pairs if x is not None and y is not None]
        size = -(-len(points) // most_points) or 1
        runs = (zip(*points[at : at + size], strict=True) for at in range(0, len(points), size))
        means = [Point(*map(statistics.fmean, each)) for each in runs]
        return cls(name, colour, means, "line" if len(means) > 3 else "marked")


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    is_log: bool
    start: float
    """In the drawing, as is `stop`."""
    stop: float

    @classmethod
    def over(cls, values: Sequence[float], is_log: bool, start: float, stop: float) -> "Axis":
        low, high = min(values), max(values)
        # A figure that only rounding moves, such as a ratio of 1, is drawn flat.
        if high - low <= 1e-5 * abs(high):
            low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
        return cls(low, high, is_log and low > 0, start, stop)

    def __call__(self, value: float) -> float:
        low, high, at = (math.log(x) if self.is_log else x for x in (self.low, self.high, value))
        share = 0.03 + 0.94 * (at - low) / (high - low)
        return round(self.start + share * (self.stop - self.start), 1)

    @property
    def ticks(self) -> list[float]:
        if self.is_log and self.high > 8 * self.low:
            decades = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            digits = (1, 2, 5) if len(decades) <= 3 else (1,)
            ticks = [n * 10.0**power for power in decades[:: len(decades) // 7 + 1] for n in digits]
        else:
            unit = 10 ** math.floor(math.log10(least := (self.high - self.low) / 5))
            step = next(n * unit for n in (1, 2, 5, 10) if n * unit >= least)
            ticks = [(math.ceil(self.low / step) + n) * step for n in range(6)]
        return [tick for tick in ticks if self.low <= tick <= self.high * (1 + 1e-9)]


@dataclass
class Chart:
    title: str
    across: str
    series: list[Series] = field(default_factory=list)
    logs: Literal["", "x", "y", "xy"] = ""
    has_legend: bool = False

    def __bool__(self) -> bool:
        return any(each.points for each in self.series)

    @property
    def _points(self) -> Iterator[Point]:
        return (point for each in self.series for point in each.points)

    @cached_property
    def x(self) -> Axis:
        return Axis.over([point.x for point in self._points], "x" in self.logs, 48, 346)

    @cached_property
    def y(self) -> Axis:
        ends = [point.y + side * point.error for point in self._points for side in (-1, 1)]
        ends += [y for each in self.series for _, *both in each.band for y in both]
        return Axis.over(ends, "y" in self.logs, 186, 6)

    def path(self, series: Series) -> str:
        return " ".join(f"{self.x(point.x)},{self.y(point.y)}" for point in series.points)

    def outline(self, series: Series) -> str:
        """Of its band."""
        corners = [(x, low) for x, low, _ in series.band]
        corners += [(x, high) for x, _, high in reversed(series.band)]
        return " ".join(f"{self.x(x)},{self.y(y)}" for x, y in corners)
