"""A run folder, as tables and a plot."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from bytelatent.core.errors import UserError
from bytelatent.system.display import format_figure, printable
from bytelatent.system.files import Row, read_rows
from bytelatent.system.long_tables import last_row
from bytelatent.system.run_folder import RunFolder

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Run:
    """The results in a run folder. Each access reads them again, so it follows a live run."""

    def __init__(self, dump_dir: str | Path) -> None:
        self.path = Path(dump_dir).expanduser().absolute()
        self._folder = RunFolder(self.path)
        if not self._folder.config.exists() and not self._folder.evals.exists():
            raise UserError(f"{self.path} is not a run folder: it has no config.yaml.")

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        lines = [repr(self)]
        if row := last_row(self._folder.metrics):
            loss = format_figure(row["loss"])
            lines.append(f"step {row['step']:,}  loss {loss}  {row['tokens']:,} tokens")
        if row := last_row(self._folder.evals):
            lines += self._folder.describe_evaluation(row["step"])
        printer.text("\n  ".join(lines))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    @property
    def metrics(self) -> "DataFrame":
        """A row for each logged step."""
        return to_frame(read_rows(self._folder.metrics), ["step", "loss"])

    @property
    def evals(self) -> "DataFrame":
        """A row for each figure."""
        return to_frame(read_rows(self._folder.evals), ["step", "task", "metric", "value"])

    @property
    def probes(self) -> "DataFrame":
        """With `probe_freq`, a row for each block's and each parameter's statistics."""
        return to_frame(read_rows(self._folder.probes), ["step", "kind", "name", "mean"])

    @property
    def samples(self) -> "DataFrame":
        """The continuations of `eval.prompts`."""
        return to_frame(read_rows(self._folder.samples), ["step", "prompt", "text"])

    def plot(self) -> "Figure":
        """Training and validation loss against steps."""
        marked = defaultdict(list)
        for row in (row for row in read_rows(self._folder.evals) if row["metric"] == "loss"):
            marked[row["task"]].append({"step": row["step"], "loss": row["value"]})
        return plot_losses(self.path.name, {"training": read_rows(self._folder.metrics)}, marked)


def plot_losses(
    title: str, lines: Mapping[str, list[Row]], marked: Mapping[str, list[Row]] = {}
) -> "Figure":
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6.4, 3.6), layout="constrained")
    for style, curves in (("-", lines), ("o-", marked)):
        for name, rows in curves.items():
            columns = ([row[key] for row in rows] for key in ("step", "loss"))
            axes.plot(*columns, style, label=name.replace("$", r"\$"))
    axes.set(xlabel="step", ylabel="loss", title=title.replace("$", r"\$"))
    axes.legend(axes.lines, [str(x.get_label()) for x in axes.lines])  # also those named _x
    pyplot.close(figure)  # or a notebook would show it twice
    return figure


def to_frame(rows: list[Row], columns_if_empty: list[str]) -> "DataFrame":
    from pandas import DataFrame

    return DataFrame(rows) if rows else DataFrame(columns=columns_if_empty)


def print_results(folder: RunFolder, console: Console, step: int | None = None) -> None:
    """One evaluation, by default the newest, and its samples."""
    if rows := _of_step(read_rows(folder.evals), step):
        table = Table(
            "task", "metric", "value", "stderr", title=f"Step {rows[0]['step']}", box=None
        )
        for row in rows:
            metric = f"{row['metric']} ({row['filter']})" if "filter" in row else row["metric"]
            stderr = format_figure(row["stderr"]) if "stderr" in row else ""
            table.add_row(Text(row["task"]), Text(metric), format_figure(row["value"]), stderr)
        console.print(table)
    for sample in _of_step(read_rows(folder.samples), step):
        text = Text.assemble((printable(sample["prompt"]), "bold"), printable(sample["text"]))
        console.print("\nSample:", text, sep="\n", soft_wrap=True)


def _of_step(rows: list[Row], step: int | None) -> list[Row]:
    return [row for row in rows if row["step"] == (rows[-1]["step"] if step is None else step)]
