"""Two more real clusters inside scripts/slurm_lab, which know each other through slurmdbd."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from bytelatent.launchers.config import SlurmLauncher
from bytelatent.launchers.slurm import Request
from bytelatent.launchers.slurm_jobs import SlurmJob, local_cluster
from bytelatent.system.files import write_json
from tests.helpers import ROOT, wait_until

pytestmark = pytest.mark.slurm

ACCOUNTS = """
AuthInfo=socket={munge}
DbdHost=localhost
DbdAddr=127.0.0.1
DbdPort=7000
PidFile={home}/accounts.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort=7001
"""
CLUSTER = """
ClusterName={name}
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
AuthInfo=socket={munge}
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort=7000
AccountingStoragePass={munge}
ProctrackType=proctrack/linuxproc
StateSaveLocation={home}/{name}
SlurmctldPidFile={home}/{name}/controller.pid
SlurmdSpoolDir={home}/{name}
SlurmdPidFile={home}/{name}/node.pid
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName={name} NodeAddr=127.0.0.1 Port={node_port} CPUs=8
PartitionName=main Nodes=ALL Default=YES
"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def clusters(tmp_path_factory):
    """The folder with dawn.conf and dusk.conf."""
    if not all(map(shutil.which, ("slurmdbd", "mariadb-install-db", "my_print_defaults"))):
        pytest.skip("needs Debian's slurmdbd, mariadb-server-core and mariadb-client-core")
    home = tmp_path_factory.mktemp("clusters")
    names = {"home": home, "munge": Path(os.environ["BYTELATENT_SLURM_LAB"], "munge")}
    names["host"] = socket.gethostname().partition(".")[0]
    with ExitStack() as running:

        def start(port, settings, *command):
            env = os.environ | {"SLURM_CONF": str(home / settings)}
            daemon = running.enter_context(subprocess.Popen(command, env=env))
            running.callback(daemon.kill)
            wait_until(lambda: is_listening(port), 60, pause=0.1)

        database = ["--no-defaults", "--user=root", f"--datadir={home}/database"]
        subprocess.run(["mariadb-install-db", *database], check=True)
        address = ["--bind-address=127.0.0.1", "--port=7001", f"--socket={home}/socket"]
        start(7001, "", "mariadbd", *database, *address, "--skip-grant-tables")
        (home / "slurmdbd.conf").touch(0o600)
        (home / "slurmdbd.conf").write_text(ACCOUNTS.format(**names))
        start(7000, "dawn.conf", "slurmdbd", "-D")
        for name, port in (("dawn", 7010), ("dusk", 7020)):
            (home / name).mkdir()
            settings = CLUSTER.format(name=name, port=port, node_port=port + 1, **names)
            (home / f"{name}.conf").write_text(settings)
            start(port, f"{name}.conf", "slurmctld", "-D")
            start(port + 1, f"{name}.conf", "slurmd", "-D", "-N", name)
        yield home


@pytest.fixture
def log_in(clusters, monkeypatch):
    def log_in(name):
        monkeypatch.setenv("SLURM_CONF", str(clusters / f"{name}.conf"))
        local_cluster.cache_clear()

    log_in("dawn")
    yield log_in
    local_cluster.cache_clear()


def submit(logs, function=print, count=1, **sbatch):
    request = Request(SlurmLauncher(gpus_per_node=0, sbatch=sbatch), "test")
    request.check()
    jobs = request.submit(logs, [function] * count, str(ROOT))
    jobs[0].record(logs)
    return jobs[0]


def test_a_job_is_followed_on_its_cluster_though_another_has_the_same_id(log_in, tmp_path):
    near, far = submit(tmp_path / "near", hold=True), submit(tmp_path, hold=True, clusters="dusk")
    assert (far.id, far.cluster, far.state) == (near.id, "dusk", "PENDING")
    SlurmJob.alive(tmp_path).cancel()
    assert (far.state, near.state, SlurmJob.alive(tmp_path)) == ("CANCELLED", "PENDING", None)

    log_in("dusk")
    SlurmJob.alive(tmp_path / "near").cancel()
    log_in("dawn")
    assert near.state == "CANCELLED"


def test_an_array_that_either_cluster_may_take_runs_and_is_found(log_in, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "dawn,dusk")
    job = submit(tmp_path, partial(os.system, "echo ran on $SLURM_CLUSTER_NAME."), count=2)
    wait_until(job.is_done, pause=0.2)
    assert job.state == "COMPLETED"
    assert f"ran on {job.cluster}." in job.log.read_text()


def test_a_record_that_names_no_cluster_is_of_this_one(log_in, tmp_path):
    job, record = submit(tmp_path, hold=True), tmp_path / "job.json"
    write_json(record, {"id": job.id, "log": str(job.log), "at": str(record.resolve())})
    assert SlurmJob.alive(tmp_path) == job


def test_a_run_that_is_carried_to_an_unrelated_cluster_has_no_job_there(log_in, tmp_path):
    submit(tmp_path, hold=True)
    os.environ["SLURM_CONF"] = f"{os.environ['BYTELATENT_SLURM_LAB']}/slurm.conf"
    local_cluster.cache_clear()
    assert SlurmJob.alive(tmp_path) is None
