"""The logic of `scripts/gpu_check`, which needs no GPU."""

import json
import math
import os
import subprocess
import sys
import time

import psutil
import pytest

import bytelatent as bl
from scripts.bench import large_lm
from scripts.bench.contest import in_own_process
from scripts.gpu.__main__ import run
from scripts.gpu.report import Report
from scripts.gpu.turns import FINDINGS_FILE, FINISHED, Outcome, Step
from tests.helpers import ROOT


def run_in_shells(scripts, folder):
    """`scripts` maps a step's name to its script and its reserved seconds."""
    steps = [
        Step(name, ["sh", "-c", f"cd '{folder}'; {script}"], seconds)
        for name, (script, seconds) in scripts.items()
    ]
    deadline = time.monotonic() + sum(step.reserved_seconds for step in steps)
    report = Report(emulated=False, overrides=[])
    run(steps, deadline, report, folder, folder)
    return report


def test_a_hanging_and_a_failing_step_leave_the_next_its_turn_and_no_process(tmp_path):
    hang = f"echo '{{\"so_far\": 1}}' > ${FINDINGS_FILE}; "
    hang += "setsid sleep 600 & echo $! > hanging.pid; sleep 600"
    fail = "setsid sleep 600 & echo $! > failing.pid; echo out of memory; exit 3"
    scripts = {
        "hangs": (hang, 2),
        "fails": (fail, 60),
        "reads": ("cp gpu_check.json seen_by_the_last_step.json", 60),
    }
    report = in_own_process(run_in_shells, scripts, tmp_path)  # which kills all its children

    assert [each.status for each in report.outcomes.values()] == ["timed out", "failed", "finished"]
    assert report.has_failed
    for name in ("hanging.pid", "failing.pid"):
        assert not psutil.pid_exists(int((tmp_path / name).read_text()))
    earlier = json.loads((tmp_path / "seen_by_the_last_step.json").read_text())["outcomes"]
    assert earlier["hangs"]["findings"] == {"so_far": 1}
    assert earlier["fails"]["cause"] == "out of memory"
    assert "out of memory" in (tmp_path / "gpu_check.md").read_text()


def report_of(**findings):
    outcomes = {step: Outcome(FINISHED, findings=found) for step, found in findings.items()}
    return Report(emulated=False, overrides=[], gpus=1, outcomes=outcomes)


@pytest.mark.parametrize(("loss", "differs"), [(9.05, False), (9.2, True), (math.nan, True)])
def test_speeds_are_compared_and_losses_that_differ_fail_the_check(loss, differs):
    report = report_of(
        bf16={"speeds": [4.0, 9.0, 6.0], "losses": [10.0, 9.0], "peak_bytes": 2**30},
        torchtitan={"speeds": [5.0], "losses": [10.0, loss], "peak_bytes": 2**31},
    )
    assert "| bytelatent, bf16 | 6 | 4-9 | 1.200x | 1.0 |" in report.page()
    assert report.has_failed == ("DIFFER" in report.page()) == differs


def test_steps_without_values_are_reported_as_neither_measured_nor_checked():
    page = report_of(bf16={"peak_bytes": 2**30}, cpu_losses={"losses": {"fp32": [1.0]}}).page()
    assert (page.count("not measured"), page.count("not checked")) == (3, 4)


def test_the_benchmark_differs_from_large_lm_only_in_its_data(tmp_path):
    own = bl.load_config(["+experiment=large_lm"]).model_dump()
    timed = large_lm.config(tmp_path, updates=30, gpus=2).model_dump()
    assert {key for key in own if own[key] != timed[key]} == {"data", "model", "eval", "dump_dir"}
    assert timed["model"] == own["model"] | {"vocab_size": 128_256}
    changed = {key for key, value in own["data"].items() if timed["data"][key] != value}
    assert changed == {"root_dir", "sources", "tokenizer", "global_batch_size"}
    assert timed["data"]["global_batch_size"] == 8


def test_a_python_without_the_packages_is_told_what_it_lacks(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    variables = {"PATH": os.environ["PATH"], "VIRTUAL_ENV": str(tmp_path / "bare")}
    result = subprocess.run(
        [ROOT / "scripts/gpu_check"],
        env=variables | {"OUT": str(tmp_path / "out")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2
    assert "hydra-core" in result.stderr and "--wheels" in result.stderr
    assert "Traceback" not in result.stderr
    assert "hydra-core" in (tmp_path / "out/gpu_check.md").read_text()
