import math
import os
import subprocess
import sys
from collections import Counter

import pytest

import bytelatent as bl
from bytelatent.data import embedded
from tests.helpers import ROOT, column, debug_arguments, run_app


def test_large_lm_trains_and_evaluates_at_tiny_scale(tmp_path):
    result = run_app("train", "+experiment=large_lm", "+scale=tiny", cwd=tmp_path)
    run = bl.Run(tmp_path / "runs/large_lm_tiny")
    assert run.metrics["loss"].iloc[-1] < run.metrics["loss"].iloc[0]
    assert set(run.evals["metric"]) == {"loss", "bits_per_byte", "acc", "exact_match"}
    assert "Sample:" in result.stdout


def test_large_lm_without_its_data_says_what_is_missing_and_where(tmp_path):
    error = run_app("train", "+experiment=large_lm", cwd=tmp_path, status=2).stderr
    assert f"{tmp_path}/data/shuffled/dclm_baseline_1.0" in error
    assert f"{tmp_path}/tokenizers/cl_toplang_128k.tiktoken" in error
    assert list(tmp_path.iterdir()) == []


def test_a_mistake_exits_with_status_2_and_one_line():
    error = run_app("train", "+optim.lrr=1", status=2).stderr
    assert error == "error: There is no key optim.lrr. Did you mean optim.lr?\n"


def test_help_and_cfg_show_the_keys(tmp_path):
    assert "optim.lr = 0.0003" in run_app("train", "--help").stdout
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.yaml").write_text("dim: 96")
    assert "dim: 96" in run_app("train", "model=mine", "--cfg", "job", "-cd", tmp_path).stdout


def test_a_sweep_trains_each_run_in_its_own_folder(tmp_path):
    run_app("train", "--multirun", *debug_arguments(tmp_path, "optim.lr=1e-3,3e-3", "steps=3"))
    assert [column(tmp_path / f"optim.lr={lr}", "lr")[-1] for lr in (0.001, 0.003)] == [
        0.001,
        0.003,
    ]


def test_torchrun_gives_the_same_losses_with_an_evaluation_beside_it(tmp_path, finished_run):
    settings = ["async_eval_gpus=1", "stop.every_steps=10"]
    run_app("train", *debug_arguments(tmp_path, *settings), ranks=2)
    assert column(tmp_path) == pytest.approx(column(finished_run.path)[:10], abs=1e-4)
    expected = finished_run.evals.query("step == 10")["value"].tolist()
    assert bl.Run(tmp_path).evals["value"].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_the_quickstart_beats_a_unigram_model(tmp_path):
    environment = os.environ | {"BYTELATENT_PYTHON": sys.executable}
    output = subprocess.check_output(
        ROOT / "scripts/quickstart", cwd=tmp_path, env=environment, text=True
    )
    assert "Sample:" in output
    run = bl.Run(tmp_path / "runs/first_model")
    figures = run.evals.groupby(["task", "metric"])["value"].last()
    tokenizer = bl.load(run.path)._model.tokenizer
    for source in embedded.SOURCES:
        # Its best case: the same tokens, counted on this source alone.
        counts = Counter(tokenizer.encode("".join(embedded.texts(source, "*.chunk.*"))))
        text, total = "".join(embedded.texts(source, "*.val.*")[:64]), counts.total() + 2048
        bits = sum(-math.log2((counts[token] + 1) / total) for token in tokenizer.encode(text))
        assert figures[f"validation/{source}", "bits_per_byte"] < 0.6 * bits / len(text.encode())
