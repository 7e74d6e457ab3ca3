"""What runs of several sizes say of a larger one: the scaling law, and IsoFLOP curves."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bytelatent.reporting.charts import GREY, Chart, Point, Series, colour, short
from bytelatent.reporting.comparison import Comparison
from bytelatent.reporting.record import Record
from bytelatent.reporting.scaling import ScalingLaw, fit_scaling_law

_FEWEST_SIZES = 3
_SAME_BUDGET = 1.1  # Runs are whole steps long, so their budgets match only within such a factor.
_MOST_CURVES = 8


class Rung(NamedTuple):
    parameters: int
    tokens: int
    flops: float
    figure: float


class Target(NamedTuple):
    """A run that the law is to predict."""

    parameters: float
    tokens: float
    record: Record | None = None


class Prediction(NamedTuple):
    metric: str
    parameters: float
    tokens: float
    value: float
    low: float
    high: float
    """With `low`, the 90% interval."""
    measured: float | None
    """If that run has finished."""

    def __str__(self) -> str:
        text = (
            f"For {short(self.parameters)} parameters and {short(self.tokens)} tokens, the law "
            f"predicts a {self.metric} of {self.value:.4f} ({self.low:.4f} to {self.high:.4f})."
        )
        if self.measured is None:
            return text
        error = self.value - self.measured
        share = f" ({error / self.measured:+.1%})" if self.measured else ""
        return (
            f"{text} The run reached {self.measured:.4f}, so the law is off by {error:+.4f}{share}."
        )


@dataclass(frozen=True)
class Ladder:
    comparison: Comparison
    target: Target | None = None

    @cached_property
    def rungs(self) -> list[Rung]:
        """The best group of each number of parameters and of tokens.

        A branch and the run to be predicted are none.
        """
        held_out = self.target.record.folder if self.target and self.target.record else None
        best: dict[tuple[int, int], Rung] = {}
        for group in self.comparison.ranked_groups:
            if not group.figure or any(record.folder == held_out for record in group.records):
                continue
            run = group.scored[0]
            if run.parameters and run.metrics and not run.keys.get("branch_from"):
                scale = run.parameters, run.last["tokens"]
                best.setdefault(scale, Rung(*scale, run.last.get("flops") or 0, group.figure.value))
        return sorted(best.values())

    @cached_property
    def law(self) -> ScalingLaw | None:
        losses = {(rung.parameters, rung.tokens): rung.figure for rung in self.rungs}
        return fit_scaling_law(losses) if self.comparison.lower_is_better else None

    @cached_property
    def prediction(self) -> Prediction | None:
        """Without a target, of a run with ten times the compute of the ladder's best."""
        if (law := self.law) is None:
            return None
        best, metric = min(self.rungs, key=lambda rung: rung.figure), self.comparison.metric
        has_one_length = len({rung.tokens for rung in self.rungs}) == 1
        more_parameters, more_tokens = (10, 1) if has_one_length else (10**0.5, 10**0.5)
        parameters, tokens, run = self.target or Target(
            round(best.parameters * more_parameters), round(best.tokens * more_tokens)
        )
        measured = run.figures.get(metric) if run and run.state == "finished" else None
        low, high = law.interval(parameters, tokens)
        return Prediction(metric, parameters, tokens, law(parameters, tokens), low, high, measured)

    @cached_property
    def budgets(self) -> list[list[Rung]]:
        """The rungs of each budget of FLOPs that has enough sizes for a curve."""
        budgets: list[list[Rung]] = []
        for rung in sorted(self.rungs, key=lambda rung: rung.flops):
            if budgets and rung.flops <= _SAME_BUDGET * budgets[-1][0].flops:
                budgets[-1].append(rung)
            elif rung.flops:
                budgets.append([rung])
        return [
            sorted(rungs)
            for rungs in budgets
            if len({rung.parameters for rung in rungs}) >= _FEWEST_SIZES
        ]

    @property
    def charts(self) -> list[Chart]:
        return [*filter(None, (self._size_chart(), self._isoflop_chart(), self._law_chart()))]

    def _law_chart(self) -> Chart | None:
        if (law := self.law) is None or (predicted := self.prediction) is None:
            return None
        chart = Chart("Measured against the law", "the law's value", has_legend=True)
        measured = [Point(law(rung.parameters, rung.tokens), rung.figure) for rung in self.rungs]
        ends = [*(point.x for point in measured), predicted.value]
        diagonal = [Point(value, value) for value in (min(ends), max(ends))]
        middle, reach = (predicted.high + predicted.low) / 2, (predicted.high - predicted.low) / 2
        chart.series += [
            Series("", GREY, diagonal, "dashed"),
            Series("the ladder", colour(0), measured, "marks"),
            Series("predicted, 90%", colour(1), [Point(predicted.value, middle, reach)], "marks"),
        ]
        if predicted.measured is not None:
            reached = [Point(predicted.value, predicted.measured)]
            chart.series.append(Series("reached", colour(2), reached, "marks"))
        return chart

    def _size_chart(self) -> Chart | None:
        """A curve for each number of tokens that several sizes share."""
        if (law := self.law) is None:
            return None
        lengths = [rung.tokens for rung in self.rungs]
        shared = sorted({tokens for tokens in lengths if lengths.count(tokens) > 1})
        chart = Chart(self.comparison.metric, "parameters", logs="xy", has_legend=True)
        sizes = np.geomspace(self.rungs[0].parameters, self.rungs[-1].parameters, 41).tolist()
        for number, tokens in enumerate(shared[-_MOST_CURVES:] if law.b else [0]):
            rungs = (rung for rung in self.rungs if tokens in (0, rung.tokens))
            measured = [Point(rung.parameters, rung.figure) for rung in rungs]
            fitted = [Point(size, law(size, tokens)) for size in sizes]
            name = f"{tokens:,} tokens" if tokens else "measured"
            chart.series.append(Series(name, colour(number), measured, "marks"))
            chart.series.append(Series("", colour(number), fitted, "dashed"))
        return chart

    def _isoflop_chart(self) -> Chart:
        """As in Hoffmann et al., a parabola in the size's logarithm finds each budget's best."""
        chart = Chart(f"IsoFLOP curves: {self.comparison.metric}", "parameters", [], "x", True)
        for number, rungs in enumerate(self.budgets[-_MOST_CURVES:]):
            sizes = np.log([rung.parameters for rung in rungs])
            parabola = np.polyfit(sizes, [rung.figure for rung in rungs], 2)
            turn = -parabola[1] / (2 * parabola[0]) if parabola[0] else math.inf
            has_best = (parabola[0] > 0) == self.comparison.lower_is_better
            name = f"{rungs[0].flops:.2g} FLOPs"
            if has_best and sizes[0] <= turn <= sizes[-1]:
                name += f", best at {short(round(math.exp(turn)))}"
            measured = [Point(rung.parameters, rung.figure) for rung in rungs]
            fitted = [
                Point(math.exp(size), float(np.polyval(parabola, size)))
                for size in np.linspace(sizes[0], sizes[-1], 25)
            ]
            chart.series.append(Series(name, colour(number), measured, "marks"))
            chart.series.append(Series("", colour(number), fitted, "dashed"))
        return chart
