import itertools
import json
import re
import shutil
from html.parser import HTMLParser

import pytest

import bytelatent as bl
from bytelatent.reporting.charts import Axis, Series
from bytelatent.reporting.scaling import fit_scaling_law
from bytelatent.system.files import read_rows, write_rows
from tests.helpers import debug_arguments, debug_config, fit, run_app

HOSTILE = '</title></pre>"><script>alert(1)</script><img src=x>{{7*7}}'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())


def test_a_run_ends_with_a_page_that_needs_nothing_else_and_keeps_text_as_text(tmp_path):
    config = debug_config(tmp_path / "<b>&", "steps=2", "probe_freq=1", "model.moe.n_experts=4")
    prompted = config.eval.model_copy(update={"prompts": [HOSTILE]})
    launcher = config.launcher.model_copy(update={"env": {"TOKEN": "s3cret"}})
    fit(config.model_copy(update={"name": HOSTILE, "eval": prompted, "launcher": launcher}))
    page = Page(source := (tmp_path / "<b>&/report.html").read_text())
    assert page.texts.count(HOSTILE) == 2 and "<b>&" in page.texts and "s3cret" not in source
    assert not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    assert not any(name in ("src", "href") for _, each in page.tags for name in each)
    assert {
        *("finished", "step", "tokens", "FLOPs", "validation/python_code/bits_per_byte"),
        *("Tokens a second", "Peak memory, GiB", "Busiest expert, over the mean", "Data mix"),
        *("Attention entropy, nats", "Gradients, RMS", "layers.3", "Samples"),
    } <= set(page.texts)


@pytest.mark.parametrize(("steps", "first"), [([20], "Loss"), ([10, 20], "t/acc")])
def test_a_run_opens_with_its_figures_curve_only_if_there_is_one(
    steps, first, finished_run, tmp_path
):
    folder = shutil.copytree(finished_run.path, tmp_path / "run")
    rows = [{"task": "t", "metric": "acc", "step": step, "value": 0.5} for step in steps]
    write_rows(folder / "evals.jsonl", rows)
    assert re.findall("<h2>(.*?)</h2>", bl.Report(folder, metric="t/acc").html)[0] == first


def test_error_bars_span_the_standard_error_and_gaps_do_no_harm(finished_run, tmp_path):
    folder = shutil.copytree(finished_run.path, tmp_path / "run")
    rows = [{"step": 10, "value": 0.5, "stderr": 0.1}, {"step": 20, "value": 0.7, "stderr": 0.05}]
    rows += [{"step": 30, "value": None}]
    write_rows(folder / "evals.jsonl", [{"task": "t", "metric": "acc", **row} for row in rows])
    write_rows(
        folder / "metrics.jsonl", [r | {"loss": None} for r in read_rows(folder / "metrics.jsonl")]
    )
    bars = [
        each["d"] for _, each in Page(bl.Report(folder).html).tags if each.get("class") == "error"
    ]
    (low, high), (next_low, next_high) = (map(float, re.findall(r"[ V]([\d.]+)", d)) for d in bars)
    assert (low - high, high - next_low) == pytest.approx(
        (2 * (next_low - next_high), (next_low - next_high) / 2), abs=0.3
    )


def test_each_state_of_a_job_is_told(tmp_path):
    class Failing(bl.Callback):
        def after_step(self, loop):
            raise ZeroDivisionError("<of its own>")

    fit(debug_config(tmp_path / "stopped", "stop.every_steps=1"))
    with pytest.raises(ZeroDivisionError):
        bl.Trainer(debug_config(tmp_path / "failed"), callbacks=[Failing()]).fit()
    assert "ZeroDivisionError: &lt;of its own&gt;" in (tmp_path / "failed/report.html").read_text()
    with bl.Trainer(debug_config(tmp_path / "live")) as trainer:
        trainer.step()
        assert bl.Report(tmp_path).table["state"].to_dict() == {
            "failed": "failed",
            "live": "running",
            "stopped": "stopped",
        }
    assert bl.Report(tmp_path / "live").table["state"].item() == "interrupted"


def test_odd_runs_neither_win_nor_spoil_the_comparison(finished_run, tmp_path):
    for name in ("pruned", "worse", "diverged", "damaged"):
        shutil.copytree(finished_run.path, tmp_path / name)
    shutil.rmtree(tmp_path / "pruned/checkpoints")
    evals, metrics = (read_rows(finished_run.path / f"{x}.jsonl") for x in ("evals", "metrics"))
    write_rows(tmp_path / "worse/evals.jsonl", [row | {"value": 9.0} for row in evals])
    write_rows(tmp_path / "worse/metrics.jsonl", [row | {"grad_norm": 9.0} for row in metrics])
    write_rows(tmp_path / "diverged/evals.jsonl", [row | {"value": None} for row in evals])
    write_rows(tmp_path / "diverged/metrics.jsonl", [row | {"loss": None} for row in metrics])
    (tmp_path / "damaged/environment.json").write_text("")
    report = bl.Report(tmp_path)
    assert report.table["state"].tolist() == ["damaged", "diverged", "finished", "finished"]
    assert (report.metric, report.best.path.name) == ("validation/bits_per_byte", "pruned")
    assert bl.Report(tmp_path, metric="grad_norm").best == report.best
    assert "Restore the file" in report.html


@pytest.mark.slow
def test_a_sweep_gets_its_differences_its_best_run_and_a_scaling_law(tmp_path):
    swept = "model.dim=16,32,64", "optim.lr=1e-4,1e-2", "steps=6", "data.load_async=false"
    run_app("train", "--multirun", *debug_arguments(tmp_path, *swept, "model.n_layers=1"))
    report = bl.Report(tmp_path)
    table = report.table
    assert list(table.columns[:3]) == ["model.dim", "optim.lr", "state"]
    assert report.best == bl.Run(tmp_path / table["validation/bits_per_byte"].idxmin())
    assert report.best.path.name == "model.dim=64,optim.lr=0.01"
    assert (
        bl.Report(tmp_path, metric="tokens_per_second").best.path.name
        == table["tokens_per_second"].idxmax()
    )
    for parameters, best in table.groupby("parameters")[report.metric].min().items():
        assert report.scaling_law(parameters) == pytest.approx(best, rel=0.05)
    assert str(report.scaling_law) in Page((tmp_path / "report.html").read_text()).texts
    two = [path.name for path in sorted(tmp_path.glob("*dim=16*"))]
    run_app("report", *two, "out=pages/two.html", cwd=tmp_path)
    assert (
        "model.dim"
        not in (tmp_path / "pages/two.html").read_text().partition("</tr>")[0].partition("<th>")[2]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "at least one run folder"),
        (["nowhere"], "There is no folder"),
        (["{run}/checkpoints"], "holds none"),
        (["{run}", "metric=los"], "Did you mean loss"),
        (["{run}", "out={run}/metrics.jsonl"], "must end in .html"),
    ],
)
def test_mistakes_are_named(arguments, message, finished_run):
    arguments = [each.format(run=finished_run.path) for each in arguments]
    assert message in run_app("report", *arguments, status=2).stderr


def test_chinchillas_law_is_found_again():
    def law(size, tokens):
        return 1.69 + 406.4 / size**0.34 + 410.7 / tokens**0.28

    grid = list(itertools.product((10**7, 10**8, 10**9, 10**10), (10**9, 10**10, 10**11)))
    fitted = fit_scaling_law({point: law(*point) for point in grid})
    assert (fitted.floor, fitted.alpha, fitted.beta) == pytest.approx((1.69, 0.34, 0.28), abs=2e-3)
    assert fitted(7e10, 1.4e12) == pytest.approx(law(7e10, 1.4e12), abs=2e-3)
    by_size = fit_scaling_law({point: law(*point) for point in grid if point[1] == 10**9})
    assert (by_size.alpha, by_size.b) == (pytest.approx(0.34, abs=2e-3), 0)
    assert fit_scaling_law({(size, 1): size for size in (1, 2, 3, 4)}) is None
    assert fit_scaling_law({(1, 1): 2.0, (2, 1): 1.0}) is None


@pytest.mark.parametrize("values", [[0], [5, 5], [-3, 1e-9], [1e-7, 3e-3], [2.1, 2.4], [1, 1e24]])
@pytest.mark.parametrize("is_log", [False, True])
def test_an_axis_holds_its_values_and_has_ticks(values, is_log):
    axis = Axis.over(values, is_log, 0, 100)
    assert all(0 < axis(value) < 100 for value in [*values, *axis.ticks])
    assert 2 <= len(axis.ticks) <= 9


def test_a_long_run_makes_a_short_line_and_a_torn_row_is_left_out(finished_run, tmp_path):
    assert len(Series.of("", "", ((n, n) for n in range(60_000))).points) == 300
    folder = shutil.copytree(finished_run.path, tmp_path / "run")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 21})[:-3])
    assert bl.Report(folder).table["step"].item() == 20


def test_rounding_is_not_drawn_as_a_curve():
    axis = Axis.over([1 - 1e-7, 1 + 2e-7], False, 0, 100)
    assert axis(1 - 1e-7) == axis(1 + 2e-7) == 50
