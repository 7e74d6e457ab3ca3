"""`bl.Report`, and what apps.report does."""

import html
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from bytelatent.config.budgets import read_count
from bytelatent.config.keys import validate
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.reporting.comparison import Comparison
from bytelatent.reporting.ladder import Ladder, Prediction, Target
from bytelatent.reporting.page import render
from bytelatent.reporting.record import MOST_ROWS, JobState, Record, with_common_sources
from bytelatent.reporting.run import Run, plot_losses, to_frame
from bytelatent.reporting.scaling import ScalingLaw
from bytelatent.run.status import job_states
from bytelatent.system.files import write_file
from bytelatent.system.ownership import is_our_report
from bytelatent.system.run_folder import RunFolder

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

_DEEPEST_RUN = 2
_MOST_ROWS_OF_ALL = 120_000


class Report:
    """Of runs as they stand now. Each of `runs` is a `Run`, a run folder or a folder of runs.

    `metric` ranks them: a column of the metrics, or an evaluation such as piqa/acc. Unset, it is
    validation's. Differences count from `baseline`, a run or its swept values. `steps`, as in
    "4000:4200", zooms the charts. `predict` is a run, or parameters and tokens, for the scaling
    law. A notebook shows the report as its page.
    """

    def __init__(
        self,
        *runs: Run | str | Path,
        metric: str | None = None,
        baseline: Run | str | Path | None = None,
        steps: str | None = None,
        predict: Run | str | Path | tuple[float | str, float | str] | None = None,
    ) -> None:
        if not runs:
            raise UserError("A report needs at least one run folder.")
        given = [each.path if isinstance(each, Run) else RunFolder.at(each).path for each in runs]
        folders = list(dict.fromkeys(found for path in given for found in _runs_at(path)))
        home = Path(os.path.commonpath([folder.path.parent for folder in folders]))
        most_rows = min(MOST_ROWS, _MOST_ROWS_OF_ALL // len(folders) + 1)
        records = [_read(str(each.path.relative_to(home)), each, most_rows) for each in folders]
        records = with_common_sources(records)
        baseline_name = str(baseline.path if isinstance(baseline, Run) else baseline or "") or None
        self._comparison = Comparison(records, metric, baseline_name, _range_of(steps))
        self._ladder = Ladder(self._comparison, _target(predict, records) if predict else None)
        if predict:
            _ = self.prediction
        self._home = given[0] if len(given) == 1 else Path()
        self._title = (given[0] if len(given) == 1 else home).resolve().name

    def __repr__(self) -> str:
        return f"<Report of {len(self._comparison.records)} run(s) in {self._title}>"

    def _repr_html_(self) -> str:
        frame = 'sandbox style="width: 100%; height: 720px; border: 0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html)}"></iframe>'

    @cached_property
    def html(self) -> str:
        """The page, which needs no other file."""
        return render(self._title, self._ladder)

    def save(self, path: str | Path | None = None) -> Path:
        """By default as report.html: in the folder if one was given, or else in the current one."""
        target = RunFolder(self._home).report if path is None else Path(path).expanduser()
        if target.suffix.lower() not in (".html", ".htm"):
            raise UserError(f"A report is a web page, so {target} must end in .html.")
        if target.exists() and not is_our_report(target):
            raise UserError(f"{target} is not a report of ours. Move it, or name another file.")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            write_file(target, self.html)
        except OSError as error:
            raise UserError(
                f"Cannot write {target}: {error.strerror}. Name another file."
            ) from None
        return target.absolute()

    @property
    def metric(self) -> str:
        return self._comparison.metric

    @property
    def table(self) -> "DataFrame":
        """A row for each run: the keys that differ, its state, and its last figures."""
        keys = self._comparison.differing_keys
        rows = [
            {"run": each.name, **{key: each.keys.get(key) for key in keys}, "state": each.state}
            | {"parameters": each.parameters, **each.figures}
            for each in self._comparison.records
        ]
        return to_frame(rows, ["run"]).set_index("run")

    @property
    def best(self) -> Run:
        if not (ranking := self._comparison.ranking):
            raise UserError(f"No run has a figure for {self.metric} yet.")
        return Run(ranking[0].folder.path)

    @property
    def scaling_law(self) -> ScalingLaw | None:
        """Of parameters and tokens. It needs three sizes, of which the larger do better."""
        return self._ladder.law

    @property
    def prediction(self) -> Prediction:
        """The scaling law's: for `predict`, or for ten times the compute of the best run."""
        if self._ladder.prediction is None:
            raise UserError(
                "These runs give no scaling law. It needs a loss at three sizes, of which the "
                "larger do better."
            )
        return self._ladder.prediction

    @property
    def groups(self) -> "DataFrame":
        """A row for the seeds of each config, the best first: the metric's mean, and its
        difference from the baseline's, each with its standard error."""
        rows, nothing = [], (None, None)
        for group in self._comparison.ranked_groups:
            mean, stderr = group.figure or nothing
            difference, error = group.minus(self._comparison.baseline) or nothing
            rows.append(
                {"group": group.name, "seeds": len(group.scored), "mean": mean, "stderr": stderr}
                | {"difference": difference, "difference_stderr": error}
            )
        return to_frame(rows, ["group"]).set_index("group")

    def plot(self) -> "Figure":
        """Each run's training loss against steps."""
        return plot_losses(self._title, {r.name: r.metrics for r in self._comparison.records})


def _range_of(steps: str | None) -> range | None:
    if steps is None:
        return None
    ends = [read_count(each) if each != "0" else 0 for each in str(steps).split(":")]
    if len(ends) != 2 or ends[0] is None or ends[1] is None or ends[0] > ends[1]:
        raise UserError(f"steps={steps} is no range. Write its first and last step, as 4000:4200.")
    return range(ends[0], ends[1] + 1)


def _target(
    predict: Run | str | Path | tuple[float | str, float | str], ladder: Sequence[Record]
) -> Target:
    if isinstance(predict, tuple | list):
        parameters, tokens = map(read_count, predict) if len(predict) == 2 else (None, None)
        if parameters is None or tokens is None:
            raise UserError("predict takes a run, or [parameters,tokens], as in [1.2B,24B].")
        return Target(parameters, tokens)
    folder = RunFolder.at(predict.path if isinstance(predict, Run) else predict)
    record = _read(folder.path.name, folder) if folder.config.exists() else None
    if record is None or not (parameters := record.parameters):
        raise UserError(f"predict={predict} is no run that has started. Give [parameters,tokens].")
    config = validate(RunConfig, folder.read_config())
    planned = config.data.rows_in(config.steps) * config.data.seq_len
    record = replace(record, compared_sources=ladder[0].compared_sources)
    return Target(
        parameters, record.last["tokens"] if record.state == "finished" else planned, record
    )


def _read(name: str, folder: RunFolder, most_rows: int = MOST_ROWS) -> Record:
    """One damaged run must not cost a sweep its report."""
    try:
        return Record.of(name, folder, job_states(folder), most_rows)
    except UserError as error:
        return Record(name, folder, [JobState("training", "damaged", str(error))])


def _runs_at(path: Path) -> list[RunFolder]:
    if not path.is_dir():
        raise UserError(f"There is no folder {path}. Name a run's dump_dir.")
    if not (found := list(_search(path, _DEEPEST_RUN))):
        raise UserError(f"{path} is not a run folder, and holds none. Name a run's dump_dir.")
    return found


def _search(path: Path, depth: int) -> Iterator[RunFolder]:
    """A sweep's runs, which are named for their keys, may lie within the folder of another run."""
    if is_a_run := (folder := RunFolder(path)).is_in_use:
        yield folder
    for inner in sorted(path.glob("*=*" if is_a_run else "*"), key=_naturally) if depth else ():
        if inner.is_dir():
            yield from _search(inner, depth - 1)


def _naturally(path: Path) -> list[tuple[float, str]]:
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", path.name)
    return [(float(part), "") if number % 2 else (0, part) for number, part in enumerate(parts)]
