"""On the real SLURM of scripts/slurm_lab, one test at a time."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import bytelatent as bl
from bytelatent.system.files import read_rows
from tests.helpers import (
    ROOT,
    column,
    command,
    debug_arguments,
    debug_config,
    run_app,
    saved_steps,
    wait_until,
)
from tests.plugins.files import all_examples
from tests.studies.test_restarts import crashing

pytestmark = pytest.mark.slurm
TWO_NODES = ["launcher=slurm", "launcher.nodes=2"]
UNSAVED = ["eval=none", "checkpoint.dump.every=null", "checkpoint.eval.every=null"]
LONG = ["steps=400", *UNSAVED]


def slurm(*command):
    return subprocess.check_output(command, text=True).strip()


def field(job, name):
    return re.search(rf"\b{name}=(\S+)", slurm("scontrol", "show", "job", job))[1]


def gpus_of(job):
    """Node and id of each, while it runs."""
    lines = re.findall(r"Nodes=(\S+) .*IDX:([\d,-]+)", slurm("scontrol", "-d", "show", "job", job))
    return {
        (node, id_)
        for nodes, ids in lines
        for node in slurm("scontrol", "show", "hostnames", nodes).split()
        for id_ in slurm("scontrol", "show", "hostnames", f"[{ids}]").split()
    }


def rank_process(job, rank):
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            place = [process.environ().get(f"SLURM_{name}") for name in ("JOB_ID", "PROCID")]
            if place == [job, str(rank)] and process.cmdline()[2:4] == [
                "-m",
                "submitit.core._submit",
            ]:
                return process
    return None


def until(condition, seconds=240):
    wait_until(condition, seconds, pause=0.2)


def evaluation_jobs(folder):
    return [
        json.loads(path.read_text())["id"] for path in sorted(folder.glob("logs/eval/*/job.json"))
    ]


def slow_down(rank, condition):
    """Leaves it suspended once the condition holds, which a short run might not live to see."""
    deadline = time.monotonic() + 240
    with suppress(psutil.NoSuchProcess):
        rank.suspend()
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.5)
            rank.resume()
            time.sleep(0.04)
            rank.suspend()


def hold_at_first_evaluation(job, folder):
    until(lambda: rank_process(job.id, 0))
    rank = rank_process(job.id, 0)
    wait_until(lambda: len(column(folder)) >= 5)
    slow_down(rank, lambda: evaluation_jobs(folder))
    return rank


@pytest.fixture(autouse=True)
def empty_queue():
    yield
    slurm("scancel", "--me")
    until(lambda: not slurm("squeue", "--noheader"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    config = debug_config(tmp_path_factory.mktemp("unbroken"), *LONG, "launcher.gpus_per_node=2")
    launcher = config.launcher.model_copy(update={"env": {"OMP_NUM_THREADS": "1"}})
    return column(bl.launch(config.model_copy(update={"launcher": launcher})).wait(300).path)


def test_two_nodes_match_one_process_while_other_gpus_evaluate(tmp_path, finished_run):
    job = bl.launch(
        debug_config(tmp_path, *TWO_NODES, "async_eval_gpus=5", "launcher.cpus_per_gpu=2")
    )
    first = hold_at_first_evaluation(job, tmp_path)
    [evaluation, *_] = evaluation_jobs(tmp_path)
    until(lambda: field(evaluation, "JobState") == "RUNNING")
    assert (len(gpus_of(job.id)), len(gpus_of(evaluation))) == (2, 5)
    assert not gpus_of(job.id) & gpus_of(evaluation)
    first.resume()

    run = job.wait(300)
    assert column(tmp_path) == pytest.approx(column(finished_run.path), abs=1e-4)
    assert run.evals["value"].tolist() == pytest.approx(
        finished_run.evals["value"].tolist(), abs=1e-4
    )
    log = (tmp_path / "logs/rank0.log").read_text()
    assert [log.count(f"eval of step {n}  validation/python_code") for n in (10, 20)] == [1, 1]


def test_a_sweep_is_one_array_and_repeating_it_resumes_only_what_is_unfinished(tmp_path):
    def submit(*overrides):
        settings = ["steps=4", "async_eval_gpus=1", "launcher=slurm", "optim.lr=1e-3,2e-3,3e-3"]
        output = run_app("train", "-m", *debug_arguments(tmp_path, *settings, *overrides)).stdout
        return re.findall(r"Submitted job (\S+)", output)

    def wait():
        until(lambda: not slurm("squeue", "--noheader"))

    jobs = submit("stop.every_steps=2", "launcher.sbatch.hold=true")
    assert [job.partition("_")[2] for job in jobs] == ["0", "1", "2"]
    assert submit() == []
    slurm("scontrol", "release", jobs[0].partition("_")[0])
    wait()
    folders = sorted(tmp_path.glob("optim.lr=*"))
    assert [saved_steps(folder) for folder in folders] == [[2]] * 3
    assert len(submit()) == 3
    wait()
    assert [set(bl.Run(folder).evals["step"]) for folder in folders] == [{4}] * 3
    shutil.rmtree(folders[1] / "checkpoints/0000000004")
    assert len(submit()) == 1


def test_a_sweep_of_the_examples_runs_from_its_copies_of_them(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "mine")
    settings = [*all_examples(tmp_path / "mine"), "steps=4", "async_eval_gpus=1", "seed=1,2"]
    launcher = [*TWO_NODES, "launcher.sbatch.hold=true"]
    output = run_app("train", "-m", *debug_arguments(tmp_path, *settings, *launcher)).stdout
    expected = tmp_path / "alone"
    bl.Trainer(debug_config(expected, *settings[:-2], "seed=2")).fit()
    for file in (tmp_path / "mine").glob("*.py"):
        file.write_text("raise SystemExit('The user went on editing.')")
    slurm("scontrol", "release", re.findall(r"Submitted job (\d+)", output)[0])
    until(lambda: not slurm("squeue", "--noheader"))

    runs = [bl.Run(tmp_path / f"seed={seed}") for seed in (1, 2)]
    assert [set(run.evals["step"]) for run in runs] == [{4}] * 2
    for name in ("loss", "weight_drift"):
        assert column(runs[1].path, name) == pytest.approx(column(expected, name), abs=1e-4)
    assert list(runs[1].evals["value"]) == pytest.approx(bl.Run(expected).evals["value"], abs=1e-3)


def test_a_preempted_run_finishes_as_if_unbroken(tmp_path, unbroken):
    job = bl.launch(debug_config(tmp_path, *TWO_NODES, *LONG))
    until(lambda: len(column(tmp_path)) > 150)
    slurm("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")
    [saved] = saved_steps(tmp_path)
    job.wait(300)
    assert (field(job.id, "Restarts"), 150 < saved < 400) == ("1", True)
    assert column(tmp_path) == unbroken


def test_a_run_that_reaches_its_time_limit_finishes_as_if_unbroken(tmp_path, unbroken):
    limit = ["launcher.time_minutes=1", "launcher.warning_seconds=15"]
    job = bl.launch(debug_config(tmp_path, *TWO_NODES, *LONG, *limit))
    until(lambda: column(tmp_path))
    rank = rank_process(job.id, 1)
    slow_down(rank, lambda: "SIGUSR2" in job.log.read_text())
    until(lambda: not subprocess.call(["scontrol", "update", f"job={job.id}", "TimeLimit=10"]))
    with suppress(psutil.NoSuchProcess):  # its last slice of time may have been enough to stop
        rank.resume()
    job.wait(400)
    assert field(job.id, "Restarts") == "1"
    assert column(tmp_path) == unbroken


def test_a_signal_to_one_rank_requeues_once_and_scancel_stops_for_good(tmp_path):
    job = bl.launch(debug_config(tmp_path, *TWO_NODES, "steps=9000", *UNSAVED))
    until(lambda: column(tmp_path))
    rank_process(job.id, 1).terminate()
    until(lambda: saved_steps(tmp_path) and len(column(tmp_path)) > saved_steps(tmp_path)[0])
    job.cancel()
    until(job.done)
    time.sleep(3)
    assert (job.state, field(job.id, "Restarts")) == ("CANCELLED", "1")
    assert saved_steps(tmp_path)[1:] == [len(column(tmp_path))]


def test_a_job_that_cannot_be_requeued_fails(tmp_path):
    never = "launcher.sbatch={requeue:false,no-requeue:true}"
    job = bl.launch(debug_config(tmp_path, "launcher=slurm", "steps=9000", *UNSAVED, never))
    until(lambda: column(tmp_path))
    slurm("scancel", "--signal=USR2", job.id)
    with pytest.raises(bl.UserError, match="saved, but its job could not be requeued"):
        job.wait(60)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGUSR1])
def test_a_rank_that_dies_or_raises_fails_the_job_within_a_minute(
    number, tmp_path, saboteur, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(saboteur))
    folder, sabotage = tmp_path / "run", "launcher.env.SABOTAGE=raise"
    job = bl.launch(debug_config(folder, *TWO_NODES, "steps=9000", *UNSAVED, sabotage))
    until(lambda: column(folder))
    rank_process(job.id, 1).send_signal(number)
    cause = r"==== rank 1 (?s:.*)RuntimeError: sabotaged" if number == signal.SIGUSR1 else ""
    with pytest.raises(bl.UserError, match=rf"ended as FAILED.*\n{cause}"):
        job.wait(60)


def test_submitting_again_tells_why_the_last_job_ended_early(tmp_path, capsys):
    config = debug_config(tmp_path, "launcher=slurm", "launcher.setup=[no-such-command]")
    first = bl.launch(config)
    assert "ended before the run did" not in capsys.readouterr().out
    until(first.done)
    second = bl.launch(config)
    said = " ".join(capsys.readouterr().out.split())
    assert f"Job {first.id} of" in said and "no-such-command: command not found" in said
    until(second.done)


def test_a_killed_evaluation_is_reported_harms_nothing_and_is_made_up(tmp_path, finished_run):
    settings = ["launcher=slurm", "async_eval_gpus=1", "launcher.env.OMP_NUM_THREADS=1"]
    config = debug_config(tmp_path, *settings, "checkpoint.dump.keep=1", "checkpoint.eval.keep=1")
    job = bl.launch(config)
    trainer = hold_at_first_evaluation(job, tmp_path)
    [evaluation, *_] = evaluation_jobs(tmp_path)
    until(lambda: rank_process(evaluation, 0))
    rank_process(evaluation, 0).kill()
    until(lambda: field(evaluation, "JobState") == "FAILED")
    trainer.resume()
    assert set(job.wait(300).evals["step"]) == {20}
    assert "The evaluation of step 10 failed" in job.log.read_text()
    assert (column(tmp_path), saved_steps(tmp_path)) == (column(finished_run.path), [10, 20])
    assert bl.launch(config).wait(300).evals.equals(finished_run.evals)


def test_the_job_runs_the_code_and_gets_the_text_that_it_was_submitted_with(tmp_path):
    checkout, name = tmp_path / "check out", 'it\'s "a" $HOME `id` #1; é'
    for part in ("apps", "bytelatent", "conf"):
        shutil.copytree(ROOT / part, checkout / part)
    settings = [
        "+experiment=debug",
        "steps=2",
        "async_eval_gpus=1",
        "launcher=slurm",
        f"name={name}",
    ]
    settings += [
        "launcher.sbatch.hold=true",
        f"launcher.env.PYTHONPATH={checkout}",
        "launcher.env.NOTE='a \"$b\"'",
    ]
    settings += [
        "launcher.setup=['export SEEN=yes']",
        "launcher.mem_gb=3",
        "launcher.partition=urgent",
    ]
    output = run_app("train", *settings, cwd=checkout, env={"PYTHONPATH": ""}).stdout
    [job], [log] = re.findall(r"Submitted job (\d+)", output), re.findall(r"log: (.*)", output)
    (checkout / "bytelatent/train/loop.py").write_text("raise RuntimeError('edited')")
    assert slurm("squeue", "-h", "-j", job, "-o", "%j|%m|%P") == f"{name}|3G|urgent"
    slurm("scontrol", "release", job)
    until(lambda: rank_process(job, 0))
    assert rank_process(job, 0).environ().items() >= {"NOTE": 'a "$b"', "SEEN": "yes"}.items()
    until(lambda: not slurm("squeue", "--noheader"))
    assert len(bl.Run(checkout / "runs" / name).evals) == 4
    assert "step 2/2" in (checkout / log).read_text()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.n_heads=4,5", "n_heads=5"),
        ("launcher.gpus_per_node=2,3", "does not divide among 3 ranks"),
        ("launcher.partition=main,mian", "invalid partition specified: mian"),
        ("async_eval_gpus=1,9", "main (2 nodes, 16 CPUs, 32000 MB, gpu:4, time limit infinite)"),
        ("dump_dir=100%", "'%'"),
    ],
)
def test_one_bad_run_keeps_a_whole_sweep_on_the_login_node(override, message, tmp_path):
    arguments = ["-m", "+experiment=debug", "launcher=slurm", "seed=1,2", override]
    assert message in run_app("train", *arguments, cwd=tmp_path, status=2).stderr
    assert (list(tmp_path.iterdir()), slurm("squeue", "--noheader")) == ([], "")


def test_plain_srun_trains_on_its_tasks(tmp_path, finished_run):
    train = command("train", *debug_arguments(tmp_path, "eval=none"))
    subprocess.run(["srun", "--nodes=2", *train], cwd=ROOT, check=True)
    assert column(tmp_path) == pytest.approx(column(finished_run.path), abs=1e-4)
    assert (tmp_path / "logs/rank1.log").exists()


def test_the_manuals_script_for_torchrun_saves_and_requeues_on_a_warning(tmp_path):
    [script] = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/clusters.md").read_text(), re.S)
    (tmp_path / "train.sh").write_text(script)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    variables = {"PATH": path, "PYTHONPATH": str(ROOT), "PET_LOCAL_ADDR": "127.0.0.1"}
    arguments = debug_arguments(tmp_path / "run", "steps=9000", *UNSAVED)
    submit = ["sbatch", "--parsable", "--gpus-per-node=1", "train.sh", *arguments]
    job = subprocess.check_output(submit, cwd=tmp_path, env=os.environ | variables, text=True)
    until(lambda: column(tmp_path / "run"))
    slurm("scancel", "--signal=USR2", job := job.strip())
    until(lambda: field(job, "Restarts") == "1", 60)
    assert saved_steps(tmp_path / "run") == [len(column(tmp_path / "run"))]
    assert (tmp_path / "run/logs/rank1.log").exists()


def test_a_run_in_a_container_without_slurms_commands_is_requeued(tmp_path):
    python = shlex.join(["env", "PATH=/nowhere", sys.executable])
    settings = ["launcher=slurm", f'launcher.python="{python}"', "launcher.sbatch.cpus-per-gpu=3"]
    settings += ["launcher.srun_args=['--export=ALL,NOTE=a b']", "data.load_async=false"]
    job = bl.launch(debug_config(tmp_path, *settings, "steps=9000", *UNSAVED))
    until(lambda: column(tmp_path))
    variables = rank_process(job.id, 0).environ()
    assert (variables["PATH"], variables["NOTE"]) == ("/nowhere", "a b")
    assert field(job.id, "NumCPUs") == "3"
    slurm("scancel", "--signal=USR2", job.id)
    until(lambda: field(job.id, "Restarts") == "1", 60)
    assert saved_steps(tmp_path) == [len(column(tmp_path))]
    assert not list(tmp_path.glob("logs/slurm/.requeue*"))


def test_hydras_own_launcher_runs_a_sweep(tmp_path, finished_run):
    hydra = ["hydra/launcher=submitit_slurm", "hydra.launcher.tasks_per_node=2"]
    run_app("train", "-m", *debug_arguments(tmp_path, "seed=42,1", "eval=none"), *hydra)
    assert column(tmp_path / "seed=42") == pytest.approx(column(finished_run.path), abs=1e-4)
    assert saved_steps(tmp_path / "seed=1") == [10, 20]
    assert json.loads((tmp_path / "seed=1/environment.json").read_text())["hardware"]["ranks"] == 2


def restarts(folder):
    return read_rows(folder / "logs/restarts.jsonl")


def test_a_killed_rank_and_a_killed_node_leave_the_losses_as_they_were(tmp_path, unbroken):
    settings = [*LONG, *TWO_NODES, "checkpoint.dump.every=20", "launcher.max_restarts=2"]
    job = bl.launch(debug_config(tmp_path, *settings))
    until(lambda: len(column(tmp_path)) > 50)
    rank_process(job.id, 1).kill()
    until(lambda: field(job.id, "Restarts") == "1")

    until(lambda: len(column(tmp_path)) > 150)
    rank = rank_process(job.id, 1)
    node, lab = rank.environ()["SLURMD_NODENAME"], Path(os.environ["BYTELATENT_SLURM_LAB"])
    daemon = psutil.Process(int((lab / f"{node}.pid").read_text()))
    for process in [daemon, rank.parent(), *rank.children(recursive=True), rank]:
        process.kill()
    # The controller would find that out by itself after SlurmdTimeout, which is five minutes.
    slurm("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=killed")
    subprocess.run(
        ["slurmd", "-c", "-N", node],
        check=True,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    slurm("scontrol", "update", f"NodeName={node}", "State=RESUME")

    job.wait(400)
    assert column(tmp_path) == unbroken
    first, second = restarts(tmp_path)
    assert 50 < first["step"] < 150 < second["step"] < 400


def test_a_fault_that_repeats_at_one_step_is_not_restarted_again(tmp_path):
    settings = ["launcher=slurm", "launcher.max_restarts=9", "eval=none", *crashing([3])]
    job = bl.launch(debug_config(tmp_path, *settings))
    with pytest.raises(bl.UserError, match="crashed twice at step 3"):
        job.wait(240)
    assert (field(job.id, "Restarts"), job.state) == ("1", "FAILED")


def test_a_search_of_eight_trials_finishes(tmp_path):
    search = ["optim.lr=tag(log,interval(1e-5,1e-1))", "hydra.sweeper.n_trials=8"]
    search += ["hydra.sweeper.n_jobs=4", "launcher=slurm", "steps=3", "data.load_async=false"]
    output = run_app("train", "-m", *debug_arguments(tmp_path, *search)).stdout
    report = bl.Report(tmp_path, metric="validation/loss")
    assert report.table["state"].tolist() == ["finished"] * 8
    assert len(list(tmp_path.glob("*/logs/job.json"))) == 8
    assert f"Thebestrunis{report.best.path}," in "".join(output.split())
