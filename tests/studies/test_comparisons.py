"""Reports of runs whose figures are made up, so that the right answer is known."""

import itertools
import json
import math
import re
import shutil
import statistics

import numpy as np
import pytest
import yaml

import bytelatent as bl
from bytelatent.reporting.scaling import fit_scaling_law
from bytelatent.system.files import write_rows
from bytelatent.system.long_tables import rows_within
from tests.helpers import run_here
from tests.reporting.test_report import Page


def law(size, tokens):
    return 1.69 + 406.4 / size**0.34 + 410.7 / tokens**0.28


def made_up(folder, validation, losses=(3.0, 2.0), parameters=1000, tokens=1000, **keys):
    """`validation` is a loss, or one for each source."""
    (folder / "logs").mkdir(parents=True)
    (folder / "logs/.ended").touch()
    steps = len(losses)
    (folder / "config.yaml").write_text(yaml.safe_dump({"steps": steps, **keys}))
    (folder / "environment.json").write_text(json.dumps({"parameters": parameters}))
    rows = [
        {"step": step, "loss": loss, "tokens": tokens * step // steps}
        for step, loss in enumerate(losses, 1)
    ]
    write_rows(
        folder / "metrics.jsonl", [r | {"flops": 6.0 * parameters * r["tokens"]} for r in rows]
    )
    by_source = validation if isinstance(validation, dict) else {"web": validation}
    scores = [{"task": f"validation/{name}", "value": value} for name, value in by_source.items()]
    write_rows(folder / "evals.jsonl", [{"step": steps, "metric": "loss", **row} for row in scores])


def test_seeds_give_a_mean_a_band_and_a_paired_difference(tmp_path):
    results = {1: [3.0, 3.2, 3.4], 2: [2.9, 3.12, 3.28], 3: [2.0, 4.6]}
    for rate, values in results.items():
        for seed, value in enumerate(values):
            made_up(tmp_path / f"lr={rate},seed={seed}", value, (5.0, value), lr=rate, seed=seed)
    report = bl.Report(tmp_path)
    groups = report.groups
    assert list(groups.index) == ["lr=2", "lr=1", "lr=3"] and report.best.path.name == "lr=3,seed=0"
    assert groups.loc["lr=1", ["mean", "stderr"]].tolist() == pytest.approx([3.2, 0.2 / 3**0.5])
    paired = [-0.1, statistics.stdev([0.1, 0.08, 0.12]) / 3**0.5]
    assert groups.loc["lr=2"].tolist()[-2:] == pytest.approx(paired)
    assert groups.loc["lr=3", "difference_stderr"] == pytest.approx(math.hypot(1.3, 0.2 / 3**0.5))
    assert bl.Report(tmp_path, baseline="lr=2").groups.loc["lr=1", "difference"] == pytest.approx(
        0.1
    )
    page = Page(report.html)
    assert any(attributes.get("class") == "band" for _, attributes in page.tags)
    assert "validation/loss against lr" in [each.get("aria-label") for _, each in page.tags]
    with pytest.raises(bl.UserError, match="none of these runs"):
        bl.Report(tmp_path, baseline="lr=9")


def test_runs_are_ranked_on_the_sources_that_all_of_them_have(tmp_path):
    made_up(tmp_path / "a", {"web": 3.0})
    made_up(tmp_path / "b", {"web": 3.1, "easy": 1.0})
    report = bl.Report(tmp_path)
    assert report.best.path.name == "a" and "sources that all runs have: web" in report.html


def test_a_spike_is_found_in_a_long_run_and_noise_is_not(tmp_path):
    losses = 2 + 5 / np.arange(1, 50_001) ** 0.3 + np.random.default_rng(0).normal(0, 0.05, 50_000)
    made_up(tmp_path / "calm", 2.0, losses.tolist())
    losses[31_337 - 1] += 1
    made_up(tmp_path / "spiky", 2.0, losses.tolist())
    assert "A spike at" not in bl.Report(tmp_path / "calm").html
    page = bl.Report(tmp_path / "spiky").html
    assert re.findall(r"A spike at step (\d+)", page) == ["31337"] and "spiky step=31337" in page

    zoomed = Page(bl.Report(tmp_path / "spiky", steps="31300:31399").html)
    line = next(attributes for tag, attributes in zoomed.tags if tag == "polyline")
    assert len(line["points"].split()) == 100
    for steps in (range(1, 3), range(49_999, 60_000), range(70_000, 70_005)):
        found = [row["step"] for row in rows_within(tmp_path / "calm/metrics.jsonl", steps)]
        assert found == [step for step in steps if step <= 50_000]


def test_a_ladder_at_matched_budgets_predicts_a_larger_run(tmp_path, capsys):
    for flops, size in itertools.product((1e18, 1e19, 1e20), (3e7, 1e8, 3e8, 1e9, 3e9)):
        size, tokens = int(size), int(flops / 6 / size)
        made_up(tmp_path / f"{flops},{size}", law(size, tokens), parameters=size, tokens=tokens)
    made_up(tmp_path / "anneal", 0.1, parameters=10**8, branch_from="elsewhere")
    prediction = bl.Report(tmp_path, predict=("70B", "1.4T")).prediction
    assert prediction.value == pytest.approx(law(7e10, 1.4e12), abs=2e-3)
    run_here("report", tmp_path, "predict=[70B,1.4T]")
    assert "For 70B parameters and 1.4T tokens" in capsys.readouterr().err
    # The law's own best size at that budget is 228M.
    [best, *_] = re.findall(
        r"1e\+19 FLOPs, best at ([\d.]+)M", (tmp_path / "report.html").read_text()
    )
    assert float(best) == pytest.approx(228, rel=0.1)


def test_a_run_that_is_predicted_stays_out_of_the_fit(parent, tmp_path):
    for size in (10**3, 10**4, 10**5):
        made_up(tmp_path / str(size), 50 / size**0.2, parameters=size)
    main = shutil.copytree(parent, tmp_path / "main")
    write_rows(
        main / "evals.jsonl",
        [{"step": 12, "task": "validation/web", "metric": "loss", "value": 1.0}],
    )
    prediction = bl.Report(tmp_path, predict=main).prediction
    assert (prediction.tokens, prediction.measured) == (12 * 512, 1.0)
    assert prediction.value == pytest.approx(50 / prediction.parameters**0.2, rel=1e-3)


@pytest.mark.slow
def test_the_intervals_hold_the_truth_about_as_often_as_they_say():
    random, held = np.random.default_rng(1), []
    grid = list(itertools.product((10**7, 10**8, 10**9), (10**9, 10**10, 10**11)))
    for _ in range(30):
        fitted = fit_scaling_law({each: law(*each) + random.normal(0, 0.01) for each in grid})
        low, high = fitted.interval(1e10, 1e12)
        held.append(low < law(1e10, 1e12) + random.normal(0, 0.01) < high)
        assert high - low < 0.4
    assert 23 <= sum(held) <= 30


def test_a_report_of_200_runs_stays_small(tmp_path):
    for number in range(200):
        losses = (5 - np.linspace(0, 2, 300) + number / 200).tolist()
        made_up(tmp_path / f"lr={number}", 3 + abs(number - 77) / 100, losses, lr=number)
    report = bl.Report(tmp_path)
    assert len(report.html) < 1e6 and report.groups.index[0] == "lr=77"
    assert len(set(re.findall(r'<g class="series line" stroke="(#\w+)"', report.html))) == 8
