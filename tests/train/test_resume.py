import os
import shutil
import signal
import subprocess

import psutil
import pytest
import torch

import bytelatent as bl
from bytelatent.system.files import read_rows
from tests.helpers import (
    ROOT,
    column,
    command,
    debug_arguments,
    debug_config,
    digest,
    fit,
    is_alive,
    on_ranks,
    saved_steps,
    wait_until,
    write_jsonl,
)

TOKENS = torch.arange(40).view(2, 20)


def assert_identical(folder, unbroken):
    for name in ("step", "loss", "grad_norm", "lr", "tokens"):
        assert column(folder, name) == column(unbroken, name)
    assert torch.equal(bl.load(folder).logits(TOKENS), bl.load(unbroken).logits(TOKENS))


@pytest.fixture(scope="module")
def stopped_run(tmp_path_factory):
    return bl.Trainer(debug_config(tmp_path_factory.mktemp("stopped"), "stop.every_steps=7")).fit()


@pytest.fixture
def stopped(stopped_run, tmp_path):
    return shutil.copytree(stopped_run.path, tmp_path / "run")


def test_a_stopped_run_resumes_bit_for_bit(stopped, finished_run):
    assert saved_steps(stopped) == [7]
    run = bl.Trainer(debug_config(stopped)).fit()
    assert_identical(stopped, finished_run.path)
    assert run.evals.equals(finished_run.evals)


def test_two_ranks_resume_bit_for_bit_and_other_numbers_within_rounding(tmp_path):
    def config(name, *overrides):
        return debug_config(
            tmp_path / name, "data.global_batch_size=12", "eval=none", "steps=12", *overrides
        )

    on_ranks(2, fit, config("unbroken"))
    on_ranks(2, fit, config("2", "stop.every_steps=5"))
    for name in "13":
        shutil.copytree(tmp_path / "2", tmp_path / name)
    on_ranks(2, fit, config("2"))
    assert_identical(tmp_path / "2", tmp_path / "unbroken")
    fit(config("1"))
    on_ranks(3, fit, config("3"))
    for name in "13":
        assert column(tmp_path / name) == pytest.approx(column(tmp_path / "unbroken"), abs=1e-4)


def start(arguments):
    return subprocess.Popen(command("train", *arguments), cwd=ROOT, stdout=subprocess.DEVNULL)


def test_a_run_killed_during_a_save_resumes_bit_for_bit_across_passes(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [f"document {n} " * n for n in range(1, 25)])
    settings = [
        f"data.root_dir='{tmp_path}'",
        "data.sources={a.jsonl:1}",
        "checkpoint.dump.every=3",
    ]
    process = start(debug_arguments(tmp_path / "run", *settings))
    wait_until((tmp_path / "run/checkpoints/.0000000009.unfinished").exists, pause=0)
    workers = psutil.Process(process.pid).children()
    process.kill()
    process.wait()
    assert workers
    wait_until(lambda: not any(map(is_alive, workers)))

    fit(debug_config(tmp_path / "run", *settings))
    fit(debug_config(tmp_path / "unbroken", *settings))
    assert_identical(tmp_path / "run", tmp_path / "unbroken")
    assert column(tmp_path / "run", "passes/a.jsonl")[-1] > 2
    assert not list((tmp_path / "run/checkpoints").glob(".*"))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15)])
def test_a_signal_saves_the_last_step_before_it_ends_the_process(number, status, tmp_path):
    process = start(debug_arguments(tmp_path, "steps=900", "checkpoint.eval.every=null"))
    wait_until(lambda: len(column(tmp_path)) >= 2)
    with pytest.raises(bl.UserError, match="Another job"):
        bl.Trainer(debug_config(tmp_path, "steps=900")).step()
    os.kill(process.pid, number)
    assert process.wait(60) == status
    assert saved_steps(tmp_path)[-1] == len(column(tmp_path)) < 900


def test_a_time_limit_saves_and_stops(tmp_path):
    fit(debug_config(tmp_path, "stop.after_minutes=1e-9"))
    assert saved_steps(tmp_path) == [1]


def test_an_unset_global_batch_stays_what_it_was_at_the_start(tmp_path):
    settings = ["data.global_batch_size=null", "stop.every_steps=1"]
    fit(debug_config(tmp_path, "data.batch_size=4", *settings))
    fit(debug_config(tmp_path, "data.batch_size=1", *settings))
    assert column(tmp_path, "tokens") == [256, 512]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.dim=32", "resume.accept_changes=true"], "another model:\n  model.dim: 64 -> 32"),
        (["model.rope_theta=500"], "another model:\n  model.rope_theta"),
        (["data.tokenizer={name:tiktoken,path:'embedded://bpe-1792'}"], "another tokenizer: bytes"),
        (
            ["optim.lr=0.1", "steps=30"],
            r"steps: 20 -> 30\n  optim.lr: 0.003 -> 0.1\n.*name.*accept_changes",
        ),
        (["data.sources={python_docs:1}"], "data.sources"),
        (["steps=5", "resume.accept_changes=true"], "past steps=5"),
        (["data.global_batch_size=7"], "does not divide"),
        (["data.sources={absent:1}"], "is missing"),
    ],
)
def test_a_refused_resume_touches_nothing(overrides, message, stopped):
    before = digest(stopped)
    with pytest.raises(bl.UserError, match=message):
        fit(debug_config(stopped, *overrides))
    assert digest(stopped) == before


def test_how_a_run_is_computed_and_watched_may_change(stopped, finished_run):
    free = ["data.batch_size=8", "data.load_async=false", "eval=none", "checkpoint.dump.every=3"]
    fit(debug_config(stopped, *free, "model.head_dim=16", "probe_freq=2"))
    assert column(stopped) == pytest.approx(column(finished_run.path), abs=1e-4)


def test_an_accepted_change_takes_effect_and_is_recorded(stopped, finished_run):
    fit(debug_config(stopped, "optim.lr=6e-3", "resume.accept_changes=true", "stop.every_steps=9"))
    fit(debug_config(stopped, "optim.lr=6e-3", "stop.every_steps=10"))
    assert column(stopped, "lr")[7] == 2 * column(finished_run.path, "lr")[7]
    change = {"step": 8, "key": "optim.lr", "old": 3e-3, "new": 6e-3}
    assert read_rows(stopped / "changes.jsonl") == [change]


def test_a_folder_with_someone_elses_config_is_not_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(bl.UserError, match=r"would overwrite its config\.yaml"):
        fit(debug_config(tmp_path))
    assert (tmp_path / "config.yaml").read_text() == "mine"
