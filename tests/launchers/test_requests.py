"""What is asked of sbatch and srun."""

import pytest

import bytelatent as bl
from bytelatent.launchers.side_jobs import side_request
from bytelatent.launchers.slurm import Request


def launcher_of(*overrides):
    return bl.load_config(["launcher=slurm", *overrides]).launcher


@pytest.mark.parametrize(
    "options",
    [
        "{cpus-per-gpu:8}",
        "{cpus_per_gpu:8,cpus_per_task:false}",
        "{cpus-per-gpu:8,cpus-per-task:null}",
    ],
)
def test_cores_may_be_asked_for_each_gpu(options):
    launcher = launcher_of(f"launcher.sbatch={options}", "launcher.mem_gb=8")
    evaluation = side_request(launcher, "eval", 2, 10)
    for request in (Request(launcher, "train"), evaluation):
        assert request.options["cpus-per-gpu"] == "8"
        assert "cpus-per-task" not in str([request.options, request.srun_arguments])
    assert evaluation.options["mem-per-cpu"] == "1024M"


def test_an_evaluation_runs_in_trainings_container_and_on_its_clusters():
    settings = ["launcher.srun_args=['--container-image=a']", "launcher.sbatch.clusters='a,b'"]
    request = side_request(launcher_of(*settings), "eval", 1, 10)
    assert "--container-image=a" in request.srun_arguments
    assert request.options["clusters"] == "a,b"
