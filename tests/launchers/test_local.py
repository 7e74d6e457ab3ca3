import os
import signal
import subprocess

import psutil
import pytest

import bytelatent as bl
from bytelatent.launchers.side_jobs import LocalCluster, SlurmCluster
from bytelatent.run.clusters import evaluation_cluster
from bytelatent.system.gpus import EMULATED_GPU
from bytelatent.system.ranks import own_place
from tests.helpers import (
    ROOT,
    column,
    command,
    debug_arguments,
    debug_config,
    is_alive,
    run_app,
    saved_steps,
    wait_until,
    write_jsonl,
)

TWO_RANKS = "launcher.gpus_per_node=2"
ENDLESS = [
    TWO_RANKS,
    "steps=9000",
    "eval=none",
    "checkpoint.dump.every=null",
    "checkpoint.eval.every=null",
]


def test_launch_trains_on_two_ranks_in_the_background_and_only_once(tmp_path, finished_run):
    config = debug_config(tmp_path, TWO_RANKS, "launcher.env={OMP_NUM_THREADS:1}")
    job = bl.launch(config)
    assert (job.state, job.done()) == ("RUNNING", False)
    assert (bl.launch(config).id, bl.launch(config).state) == (None, "RUNNING")
    run = job.wait(timeout=300)
    assert run.metrics["loss"].tolist() == pytest.approx(column(finished_run.path), abs=1e-4)
    assert "on 2 x CPU, 1 thread" in job.log.read_text()
    assert (bl.launch(config).id, bl.launch(config).state) == (None, "COMPLETED")


def test_a_mistake_that_only_the_ranks_find_is_printed_once(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["fine"])
    path.write_text(path.read_text() + "{broken\n")
    arguments = debug_arguments(tmp_path / "run", TWO_RANKS, f"data.sources={{{path}:1}}")
    assert run_app("train", *arguments, status=2).stderr.count("a.jsonl, line 2") == 1


@pytest.fixture
def start(tmp_path, saboteur):
    """Returns the command's process and its ranks, once they train."""
    started = []

    def start(*overrides, sabotage=""):
        process = subprocess.Popen(
            command("train", *debug_arguments(tmp_path / "run", *ENDLESS, *overrides)),
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": str(saboteur), "SABOTAGE": sabotage},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        wait_until(lambda: len(column(tmp_path / "run")) >= 2)
        ranks = psutil.Process(process.pid).children()
        return process, sorted(ranks, key=lambda rank: rank.environ()["RANK"])

    yield start
    for process in started:
        process.kill()


def test_a_signal_to_one_rank_makes_all_save_the_same_step(start, tmp_path):
    process, ranks = start()
    ranks[1].send_signal(signal.SIGUSR2)
    assert "SIGUSR2" in process.communicate(timeout=60)[1]
    assert saved_steps(tmp_path / "run") == [len(column(tmp_path / "run"))]
    assert not (tmp_path / "run/logs/failures.log").exists()


def test_an_exception_on_one_rank_fails_the_run_and_comes_first(start, tmp_path):
    process, ranks = start(sabotage="raise")
    ranks[1].send_signal(signal.SIGUSR1)
    assert "failures.log" in process.communicate(timeout=60)[1]
    assert process.returncode == 1
    first = (tmp_path / "run/logs/failures.log").read_text().split("==== ")[1]
    assert first.startswith("rank 1")
    assert "RuntimeError: sabotaged" in first


@pytest.mark.slow
def test_a_hung_rank_times_out_and_dumps_its_stacks(start, tmp_path):
    process, ranks = start("distributed.timeout_minutes=0.3", sabotage="hang")
    ranks[1].send_signal(signal.SIGUSR1)
    assert "timed out" in process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert "in sabotage" in (tmp_path / "run/logs/rank1.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_the_command(number, start, tmp_path):
    process, ranks = start()
    watched = bl.launch(debug_config(tmp_path / "run", *ENDLESS))
    process.send_signal(number)
    assert process.wait(60) == {signal.SIGINT: 130, signal.SIGKILL: -9}[number]
    wait_until(lambda: not any(map(is_alive, ranks)))
    assert len(saved_steps(tmp_path / "run")) == (number == signal.SIGINT)
    wait_until(watched.done)
    assert watched.state == "FAILED"


@pytest.mark.parametrize(
    ("visible", "training", "wanted", "expected"),
    [(None, 2, 8, ["2", "3"]), ("4,5,6,7", 1, 2, ["6", "7"]), (None, 4, 1, ["3"])],
)
def test_a_local_evaluation_takes_the_gpus_that_training_leaves(
    visible, training, wanted, expected, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(training))
    assert LocalCluster.beside_training(wanted, 1, gpu_count=4).gpus == expected


def test_an_emulated_run_inside_slurm_submits_no_job(tmp_path, monkeypatch):
    config = debug_config(tmp_path)
    monkeypatch.setattr(SlurmCluster, "is_reachable", lambda: True)
    assert isinstance(evaluation_cluster(config, 1), SlurmCluster)
    monkeypatch.setenv(EMULATED_GPU, "H100")
    assert isinstance(evaluation_cluster(config, 1), LocalCluster)


@pytest.mark.parametrize("nodes", ["gpu[07-09,12],cpu1", "gpu07,gpu08"])
def test_under_srun_ranks_meet_on_the_first_node(nodes, monkeypatch):
    step = {"JOB_ID": "5", "STEP_ID": "0", "PROCID": "9", "LOCALID": "1", "STEP_NODELIST": nodes}
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert own_place() is None  # a batch script
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "16")
    place = own_place()
    assert (place.rank, place.ranks, place.local_rank) == (9, 16, 1)
    assert place.meeting_point.startswith("tcp://gpu07:")


def test_a_missing_sbatch_fails_before_anything_is_written(tmp_path):
    arguments = debug_arguments(tmp_path / "run", "launcher=slurm")
    error = run_app("train", *arguments, env={"PATH": str(tmp_path)}, status=2).stderr
    assert "sbatch and srun, which are not on the PATH" in error
    assert not (tmp_path / "run").exists()


def test_a_file_for_one_launcher_runs_under_another_but_a_misplaced_override_is_refused(tmp_path):
    file = tmp_path / "big.yaml"
    file.write_text("defaults: [debug, _self_]\nlauncher: {name: slurm, nodes: 8, partition: p}\n")

    def launcher(*overrides):
        return bl.load_config([f"+experiment={file}", *overrides]).launcher

    assert (launcher().name, launcher().nodes, launcher().partition) == ("slurm", 8, "p")
    assert launcher("launcher=local") == launcher("+scale=tiny") == bl.load_config().launcher
    assert launcher("launcher=azureml").nodes == 8
    assert launcher("+scale=tiny", "launcher=slurm").partition == "p"
    with pytest.raises(bl.UserError, match="Add launcher=slurm"):
        bl.load_config(["launcher.partition=p"])
    with pytest.raises(bl.UserError, match="has one node"):
        bl.load_config(["launcher.nodes=2"])
