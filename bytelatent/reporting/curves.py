"""The charts in which each group of seeds is one curve."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from bytelatent.reporting.charts import GREY, MOST_POINTS, Chart, Point, Series, colour
from bytelatent.reporting.comparison import Comparison
from bytelatent.reporting.groups import OF_ONE_RUN, Group
from bytelatent.reporting.record import Record
from bytelatent.reporting.spikes import Spike, find_spikes
from bytelatent.system.files import Row
from bytelatent.system.long_tables import rows_within

_POINTS_IN_GREY = 30
_MOST_POINTS_IN_A_ZOOM = 2000
_SPIKE_COLOUR = "#ff1a00"  # which no run has
_MOST_SPIKES_OF_A_RUN, _MOST_SPIKES = 3, 9
_MOST_SWEPT_KEYS = 5
_ON_A_LOG_SCALE = ("loss", "grad_norm")


class Zoom(NamedTuple):
    record: Record
    spike: Spike
    charts: list[Chart]


@dataclass(frozen=True)
class Curves:
    comparison: Comparison

    def of_metric(self, title: str, key: str, across: str = "step") -> Chart:
        """Of a column of the metrics. A branch sets out from its parent's curve."""

        def points(rows: Iterable[Row]) -> list[Point]:
            pairs = ((row.get(across), row.get(key)) for row in rows)
            return [Point(x, y) for x, y in pairs if x is not None and y is not None]

        def of_run(record: Record) -> list[Point]:
            return points(self._rows[record.name])

        chart = Chart(title, across, logs="y" if key in _ON_A_LOG_SCALE else "")
        if across == "flops":
            chart = Chart(title, "FLOPs", logs="xy")
        for record in self._branches_without_parent:
            pairs = (point[:2] for point in points(self._within_steps(record.parent_metrics)))
            before = Series.of(f"the parent of {record.name}", GREY, pairs)
            chart.series.append(replace(before, style="line"))
        chart.series += [self._series(group, of_run) for group in self._back_to_front]
        if key == "loss" and across == "step":
            chart.series += self._spike_marks()
        return chart

    def of_evaluation(self, name: str) -> Chart:
        def of_run(record: Record) -> list[Point]:
            rows = self._within_steps(record.evaluation_curves.get(name, ()))
            scored = (row for row in rows if row["value"] is not None)
            return [Point(row["step"], row["value"], row.get("stderr") or 0) for row in scored]

        return Chart(name, "step", [self._series(g, of_run, True) for g in self._back_to_front])

    def of_the_ranking(self) -> list[Chart]:
        """The metric that ranks the runs: against steps, and against each number that is swept."""
        metric = self.comparison.metric
        is_evaluated = any(metric in each.evaluation_curves for each in self.comparison.records)
        charts = [self.of_evaluation(metric) if is_evaluated else self.of_metric(metric, metric)]
        n_points = sum(len(series.points) for series in charts[0].series)
        if len(self.comparison.records) == 1 and n_points == 1:
            return []  # The page opens with that figure, and one dot would push the loss from view.
        return [*filter(None, [*charts, *list(self._against_keys())[:_MOST_SWEPT_KEYS]])]

    @cached_property
    def zooms(self) -> list[Zoom]:
        """Of the highest spikes of all runs."""
        found = [
            (record, spike)
            for record in self.comparison.records
            if record.metrics
            for spike in find_spikes(record.folder.metrics, _MOST_SPIKES_OF_A_RUN)
            if self.comparison.steps is None or spike.step in self.comparison.steps
        ]
        highest = sorted(found, key=lambda each: each[1].level - each[1].loss)[:_MOST_SPIKES]
        return [Zoom(record, spike, _close_ups(record, spike)) for record, spike in highest]

    def _spike_marks(self) -> list[Series]:
        points = [Point(z.spike.step, z.spike.loss) for z in self.zooms if z.spike.loss < 1e30]
        return [Series("a spike", _SPIKE_COLOUR, points, "marks")]

    def _against_keys(self) -> Iterator[Chart]:
        scored = [(group, group.figure) for group in self._back_to_front if group.figure]
        for key in self.comparison.differing_keys:
            values = {group: group.records[0].keys.get(key) for group, _ in scored}
            numbers = {x for x in values.values() if isinstance(x, int | float)}
            if key in OF_ONE_RUN or len(numbers) < 3:
                continue
            is_wide = min(numbers) > 0 and max(numbers) >= 8 * min(numbers)
            chart = Chart(self.comparison.metric, key, logs="x" if is_wide else "")
            for group, figure in scored:
                if isinstance(x := values[group], int | float):
                    point = Point(x, figure.value, figure.error or 0)
                    paint = self.comparison.colours.get(group, GREY)
                    chart.series.append(Series(group.name, paint, [point], "marks"))
            yield chart

    def _series(
        self, group: Group, of_run: Callable[[Record], list[Point]], is_marked: bool = False
    ) -> Series:
        paint, curves = self.comparison.colours.get(group), list(map(of_run, group.records))
        by_x: dict[float, list[float]] = defaultdict(list)
        for curve in curves if len(curves) > 1 else ():
            for point in curve:
                by_x[point.x].append(point.y)
        points = [Point(x, statistics.fmean(ys)) for x, ys in sorted(by_x.items())] or curves[0]

        most = _MOST_POINTS_IN_A_ZOOM if self.comparison.steps else MOST_POINTS
        most = most if paint else _POINTS_IN_GREY
        series = Series.of(group.name, paint or GREY, (point[:2] for point in points), most)
        if paint is None:
            return replace(series, style="faint" if len(points) > 1 else "marks")
        if is_marked:
            series = Series(group.name, paint, points, "marked")
        edges = (
            Series.of("", paint, ((x, extreme(ys)) for x, ys in sorted(by_x.items())), most).points
            for extreme in (min, max)
        )
        return replace(series, band=[(a.x, a.y, b.y) for a, b in zip(*edges, strict=True)])

    @cached_property
    def _back_to_front(self) -> list[Group]:
        return sorted(self.comparison.groups, key=self.comparison.colours.__contains__)

    @cached_property
    def _rows(self) -> dict[str, list[Row]]:
        """By the run's name. Within `steps`, a long run has more of them than its record does."""
        steps, rows = self.comparison.steps, {}
        for record in self.comparison.records:
            own = record.metrics
            if steps and own:
                own = list(rows_within(record.folder.metrics, steps))
            rows[record.name] = [*self._within_steps(record.parent_metrics[-1:]), *own]
        return rows

    @cached_property
    def _branches_without_parent(self) -> list[Record]:
        """One for each parent's curve that no run of the report draws."""
        records = self.comparison.records
        drawn = {(row["step"], row.get("loss")) for record in records for row in record.metrics}
        ends = {
            (record.parent_metrics[-1]["step"], record.parent_metrics[-1].get("loss")): record
            for record in records
            if record.parent_metrics
        }
        return [record for end, record in ends.items() if end not in drawn]

    def _within_steps(self, rows: Sequence[Row]) -> list[Row]:
        steps = self.comparison.steps
        return [row for row in rows if steps is None or row["step"] in steps]


def _close_ups(record: Record, spike: Spike) -> list[Chart]:
    rows = list(rows_within(record.folder.metrics, spike.steps_around))
    charts = []
    for key, title in (("loss", "Loss"), ("grad_norm", "Gradient norm"), ("lr", "Learning rate")):
        points = [Point(row["step"], row[key]) for row in rows if row.get(key) is not None]
        charts.append(Chart(title, "step", [Series(record.name, colour(0), points, "marked")]))
    return [*filter(None, charts)]
