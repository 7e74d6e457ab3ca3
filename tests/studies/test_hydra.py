import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import bytelatent as bl
from tests.helpers import ROOT, column, run_here
from tests.studies.conftest import BRIEFLY


@pytest.fixture
def printed(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        run_here("train", *arguments)
        return list(yaml.safe_load_all(capsys.readouterr().out))

    return run


def experiment(text):
    Path("mine.yaml").write_text(f"defaults: [debug, _self_]\n{text}")
    return "+experiment=mine.yaml"


def test_the_config_is_printed_whole_or_in_part(printed):
    [job] = printed("+experiment=debug", "--cfg", "job", "--resolve")
    assert job["dump_dir"] == "runs/debug" and "hydra" not in job
    assert printed("--cfg", "job", "-p", "optim", "+experiment=debug") == [job["optim"]]
    assert printed("-c", "+experiment=debug", "--package", "optim.lr") == [3e-3]
    [both] = printed("+experiment=debug", "--cfg", "all")
    assert both.pop("hydra")["job"]["name"] == "train" and both == job
    [folder] = printed(
        "--cfg", "hydra", "-p", "hydra.run.dir", "hydra.run.dir=o/${name}", "--resolve"
    )
    assert folder == "o/quickstart"
    assert printed("-m", "optim.lr=tag(log,interval(1e-4,1))", "--cfg", "-p", "optim.lr") == [1e-4]


def test_info_is_hydras_own():
    command = [sys.executable, "-m", "apps.train", "+experiment=debug", "--info", "defaults-tree"]
    assert "model: llama_debug" in subprocess.check_output(command, cwd=ROOT, text=True)


def test_a_primary_config_of_ones_own_lies_below_the_command_line(printed):
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/wide.yaml").write_text("dim: 96\nn_heads: 2")
    Path("conf/base.yaml").write_text("seed: 7")
    Path("conf/top.yaml").write_text(
        "defaults: [config, base, {model: wide}, {data: embedded}, _self_]\nsteps: 33"
    )
    [config] = printed("--config-path", "conf", "--config-name", "top", "optim=muon", "--cfg")
    assert (config["model"]["dim"], config["seed"], config["steps"]) == (96, 7, 33)
    assert (config["name"], config["optim"]["name"]) == ("top", "muon")
    [config] = printed("-cd", "conf", "-cn", "top.yaml", "model=llama_debug", "steps=2", "--cfg")
    assert config["model"]["dim"] != 96 and config["steps"] == 2
    assert printed("-cn", "experiment/first_model", "-c") == printed(
        "+experiment=first_model", "-c"
    )
    assert printed("-cn", "config", "-c") == printed("-c")


def test_a_runs_config_serves_as_the_primary_one(printed, parent):
    [config] = printed("-cp", parent, "-cn", "config", "--cfg")
    assert (config["steps"], config["dump_dir"]) == (12, str(parent))


def test_the_hydra_block_names_the_folder_and_can_be_interpolated(printed):
    file = experiment("hydra:\n  run: {dir: 'out/${name}'}\n  job: {env_set: {A: b}}")
    config = bl.load_config([file, "eval.prompts=['${hydra:runtime.choices.model}']"])
    assert (config.dump_dir, config.eval.prompts) == ("out/mine", ["llama_debug"])
    assert config.launcher.env == {"A": "b"}
    assert bl.load_config([file, "dump_dir=here"]).dump_dir == "here"
    assert bl.load_config([file, "+scale=tiny"]).dump_dir != "out/mine"
    follows = bl.load_config(["dump_dir=${hydra:runtime.output_dir}", "hydra.run.dir=x"])
    assert follows.dump_dir == os.path.abspath("x")
    told = bl.load_config(["eval.data_dir=${hydra:runtime.output_dir}/rows"])
    assert told.eval.data_dir == os.path.abspath("runs/quickstart/rows")


def test_a_file_can_hold_a_whole_sweep(printed):
    file = experiment(
        "hydra:\n  mode: MULTIRUN\n  sweep: {dir: 's/${now:%f}', subdir: '${hydra.job.num}'}\n"
        "  sweeper:\n    params:\n      optim.lr: 0.1,0.2\n      seed: range(5)"
    )
    configs = printed(file, "seed=3", "--cfg")
    assert [(each["optim"]["lr"], each["seed"]) for each in configs] == [(0.1, 3), (0.2, 3)]
    first, second = (Path(each["dump_dir"]) for each in configs)
    assert (first.name, second.name, first.parent) == ("0", "1", second.parent)
    named = bl.load_sweep(
        ["seed=1,2", "steps=5", "hydra.sweep.subdir=${hydra.job.override_dirname}"]
    )
    assert named[1].dump_dir == "runs/quickstart/seed=2,steps=5"


def test_glob_sweeps_a_group():
    configs = bl.load_sweep(["+experiment=debug", "optim=glob(*,exclude=[f*,cos*])"])
    assert [Path(config.dump_dir).name for config in configs] == ["optim=muon", "optim=wsd"]
    assert [
        c.name
        for c in bl.load_sweep(["+experiment=glob(*po,exclude=[*_*,grpo,ppo])", "+scale=tiny"])
    ] == [
        "dpo_tiny",
        "simpo_tiny",
    ]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("optim.lr_m", "optim.lr_min_ratio="),
        ("+experiment=deb", "debug"),
        ("model=smollm3", "smollm3_3b"),
    ],
)
@pytest.mark.slow
def test_bash_completes_keys_and_options(typed, offered):
    script = """
        eval "$("$0" -m apps.train -sc install=bash)"
        COMP_LINE="$0 -m apps.train $1"; COMP_POINT=${#COMP_LINE}
        _bytelatent_complete; echo "${COMPREPLY[@]}"
    """
    command = ["bash", "-c", script, sys.executable, typed]
    assert subprocess.check_output(command, cwd=ROOT, text=True).split() == [offered]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--resolve", "Add --cfg"),
        ("--cfg -p optm", "Did you mean optim"),
        ("-cn debug", "write .experiment=NAME"),
        ("hydra/launcher=submitit_local", "need --multirun"),
        ("hydra.job.chdir=true", "not supported"),
        ("hydra.run.dir=a dump_dir=b", "Keep one"),
        ("hydra.runn.dir=a", "runn"),
        ("optim.lr=interval(0,1)", "--multirun"),
        ("-m optim.lr=glob(*)", "lists no values"),
        ("-m seed=1,2 hydra.sweep.subdir=same", "Two runs would write"),
    ],
)
def test_mistakes_are_named(arguments, message, printed):
    with pytest.raises(bl.UserError, match=message):
        printed(*arguments.split())


@pytest.mark.slow
def test_optuna_searches_an_interval_and_the_same_command_trains_nothing_again(tmp_path):
    command = [
        "-m",
        "+experiment=debug",
        f"dump_dir={tmp_path}",
        "steps=4",
        "data.load_async=false",
    ]
    command += ["optim.lr=tag(log,interval(1e-5,1e-1))", "hydra.sweeper.n_trials=4"]
    run_here("train", *command)
    report = bl.Report(tmp_path, metric="validation/loss")
    result = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert len(report.table) == 4 and (tmp_path / "report.html").exists()
    assert result["best_value"] == report.table["validation/loss"].min()
    assert report.best.path.name == f"optim.lr={result['best_params']['optim.lr']}"
    speeds = column(report.best.path, "tokens_per_second")
    run_here("train", *command)
    assert len(bl.Report(tmp_path).table) == 4
    assert column(report.best.path, "tokens_per_second") == speeds


@pytest.mark.slow
def test_a_search_maximizes_a_score_and_goes_on_past_a_run_that_diverges(tmp_path):
    command = ["-m", "+experiment=debug", f"dump_dir={tmp_path}", *BRIEFLY, "steps=9"]
    command += ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "metric=lr"]
    run_here("train", *command, "optim.lr=0.001,0.002,1e30")
    assert bl.Report(tmp_path).table["state"].tolist().count("diverged") == 1
    result = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert result["best_params"] == {"optim.lr": 0.002}
