"""The charts and tables of a report."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, cycle, groupby, islice
from typing import NamedTuple

from bytelatent.reporting.charts import Chart, Series, colour, shade
from bytelatent.reporting.curves import Curves
from bytelatent.reporting.record import Record
from bytelatent.reporting.rollouts import prompt_as_text
from bytelatent.system.files import Row, read_json
from bytelatent.system.long_tables import count_lines, rows_from, rows_of_last_step

_MOST_EVALUATION_CHARTS = 24
_MOST_PROBE_ROWS = 60_000
# Heading -> the metrics below it, and their titles. Other metrics go under their own names.
_GROUPS = {
    "Throughput and memory": {
        "tokens_per_second": "Tokens a second",
        "mfu": "Share of the peak FLOPs",
        "memory_gib": "Peak memory, GiB",
    },
    "Optimizer": {"lr": "Learning rate", "grad_norm": "Gradient norm"},
    "Expert load": {
        "experts/max_load": "Busiest expert, over the mean",
        "experts/min_load": "Idlest expert, over the mean",
        "experts/dropped": "Share of choices dropped",
    },
}
# The same for a run that learns from rewards. These charts stay where a metric is 0 throughout.
_ROLLOUT_GROUPS = {
    "Rewards": {"reward": "Reward", "tied": "Share of groups that tie"},
    "Completions": {
        "length": "Length, mean",
        "longest": "Length, longest",
        "ended": "Share that ended by themselves",
        "turns": "Turns of the model",
        "tool_errors": "Errors of the environment",
    },
    "Policy": {
        "entropy": "Entropy, nats",
        "clipped": "Share of tokens clipped",
        "ratio": "Ratio to the old policy",
        "kl": "KL from the reference",
        "sampler_ratio": "Ratio of the old policy to the sampler",
        "sampler_clipped": "Share of importance weights out of bounds",
        "staleness": "Updates since sampling",
    },
}
_SHOWN_ELSEWHERE = ("step", "loss", "tokens", "flops", "passes")
_OUTSIDE_THE_BLOCKS = ("#a9b1bd", "#56606e", "#d6336c")
_PROBES = {
    "activation": "Block outputs, RMS",
    "attention_entropy": "Attention entropy, nats",
    "weight": "Weights, RMS",
    "gradient": "Gradients, RMS",
}


class Section(NamedTuple):
    heading: str
    charts: list[Chart]


def shared_sections(curves: Curves) -> list[Section]:
    """Those in which each run, or each group of seeds, is a line."""
    records, chart = curves.comparison.records, curves.of_metric
    logged = dict.fromkeys(k for each in records for row in each.metrics for k in row if row[k])
    of_rollouts = _rollout_groups(records)
    logged |= dict.fromkeys(key for titles in of_rollouts.values() for key in titles)
    groups = of_rollouts | _GROUPS
    named = {key for titles in groups.values() for key in titles} | {*_SHOWN_ELSEWHERE}
    others = {key: key for key in logged if not {key, key.partition("/")[0]} & named}
    groups |= {"Other metrics": others}
    sections = {
        "Loss": [chart("Training loss", "loss", x) for x in ("step", "tokens", "flops")],
        "Evaluations": list(
            map(curves.of_evaluation, figure_names(records)[:_MOST_EVALUATION_CHARTS])
        ),
    }
    for name, titles in groups.items():
        sections[name] = [chart(title, key) for key, title in titles.items() if key in logged]
    return [Section(name, [*filter(None, each)]) for name, each in sections.items() if any(each)]


def _rollout_groups(records: Iterable[Record]) -> dict[str, dict[str, str]]:
    """With a chart for each reward. Empty unless a run has rollouts."""
    sampling = (each for each in records if each.folder.rollouts.exists())
    present = dict.fromkeys(key for each in sampling for row in each.metrics for key in row)
    groups = {
        heading: {key: title for key, title in titles.items() if key in present}
        for heading, titles in _ROLLOUT_GROUPS.items()
    }
    for key in present:
        if key.startswith("reward/"):
            groups["Rewards"][key] = f"Reward: {key.removeprefix('reward/')}"
    return groups


def figure_names(records: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record.evals))


def mix_charts(record: Record) -> list[Chart]:
    sources = [key.removeprefix("passes/") for key in record.last if key.startswith("passes/")]
    shares = Chart("Share of the tokens so far", "step", has_legend=True)
    passes = Chart("Passes over each source", "step", has_legend=True)
    totals = [sum(row.get(f"tokens/{name}", 0) for name in sources) for row in record.metrics]
    for number, name in enumerate(sources):
        rows = zip(record.metrics, totals, strict=True)
        pairs = ((row["step"], row.get(f"tokens/{name}", 0) / n) for row, n in rows if n)
        shares.series.append(Series.of(name, colour(number), pairs))
        counts = ((row["step"], row.get(f"passes/{name}")) for row in record.metrics)
        passes.series.append(Series.of(name, colour(number), counts))
    return [*filter(None, (shares, passes))]


def probe_charts(record: Record) -> list[Chart]:
    """A line for each block, and for each matrix outside them."""
    rows: dict[tuple[str, str], dict[int, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in _probes_of_some_steps(record):
        part = re.match(r".*?\.\d+|[^.]*", row["name"])
        rows[row["kind"], part[0] if part else ""][row["step"]].append(row)
    charts = []
    for kind, title in _PROBES.items():
        names = [name for own, name in rows if own == kind and not name.endswith("norm")]
        blocks = sorted((name for name in names if name[-1:].isdigit()), key=_in_order)
        others = [name for name in names if name not in blocks]
        colours = [shade(n, len(blocks)) for n in range(len(blocks))]
        series = [
            Series.of(name, paint, map(_pooled, rows[kind, name].items()))
            for name, paint in zip(
                blocks + others, chain(colours, cycle(_OUTSIDE_THE_BLOCKS)), strict=False
            )
        ]
        logs = kind != "attention_entropy"
        charts.append(Chart(title, "step", series, "y" if logs else "", has_legend=True))
    return [*filter(None, charts)]


def _probes_of_some_steps(record: Record) -> Iterator[Row]:
    """A step has a row for each parameter, so a long run's are thinned by whole steps."""
    stride = math.ceil(count_lines(record.folder.probes) / _MOST_PROBE_ROWS) or 1
    steps = groupby(rows_from(record.folder.probes), key=lambda row: row["step"])
    for _, rows in islice(steps, 0, None, stride):
        yield from rows


def _in_order(name: str) -> tuple[str, int]:
    stack, _, layer = name.rpartition(".")
    return stack, int(layer) if layer.isdigit() else 0


def _pooled(of_step: tuple[int, list[Row]]) -> tuple[int, float | None]:
    step, rows = of_step
    values = [row["mean" if row["kind"] == "attention_entropy" else "rms"] for row in rows]
    if None in values:
        return step, None
    return step, statistics.fmean([x * x for x in values], [r.get("count", 1) for r in rows]) ** 0.5


def profiles(record: Record) -> dict[str, Row]:
    """Of the first rank that has any."""
    files = sorted(record.folder.profiling.glob("summary-*.json"))
    by_name = {file.stem.removeprefix("summary-"): file for file in files}
    rank = min((name.rpartition("-")[2] for name in by_name), default=None)
    return {name: read_json(file) for name, file in by_name.items() if name.endswith(f"-{rank}")}


def samples(record: Record) -> list[Row]:
    """The newest evaluation's."""
    newest = rows_of_last_step(record.folder.samples)
    return [row | {"prompt": prompt_as_text(row["prompt"])} for row in newest]
