import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from azure.ai.ml import load_job

import bytelatent as bl
from bytelatent.system import mounts
from tests.helpers import column, debug_config, fit, run_app, write_jsonl

DATA = "azureml://datastores/corpora/paths/shuffled"


def test_the_job_file_has_what_azureml_needs_and_no_data_need_be_here(tmp_path):
    inputs = f"launcher.inputs={{data.root_dir:{DATA},data.tokenizer.path:{DATA}/a.tiktoken}}"
    settings = ["launcher=azureml", "launcher.nodes=8", "launcher.gpus_per_node=8", inputs]
    settings += ["launcher.compute=azureml:big", "launcher.env={NCCL_DEBUG:WARN}", "name=it's $a"]
    output = run_app("train", "+experiment=large_lm", *settings, cwd=tmp_path).stdout
    *az, file = shlex.split(output.splitlines()[-1])
    assert az == ["az", "ml", "job", "create", "--file"]
    job = load_job(file)
    assert (job.compute, job.environment) == ("big", "bytelatent@latest")
    assert (job.distribution.type, job.distribution.process_count_per_instance) == ("pytorch", 8)
    assert (job.resources.instance_count, job.environment_variables["NCCL_DEBUG"]) == (8, "WARN")
    assert (job.inputs.data_root_dir.path, job.inputs.data_root_dir.mode) == (DATA, "ro_mount")
    assert job.inputs.data_tokenizer_path.type == "uri_file"
    assert job.outputs.run.path.endswith("/runs/it's $a")
    assert job.outputs.cache.path.endswith("/bytelatent/.cache/runs/it's $a")
    assert int(job.environment_variables["DATASET_MOUNT_ATTRIBUTE_CACHE_TTL"]) > 0
    # load_job does not check this.
    named = {f"{kind}.{name}" for kind in ("inputs", "outputs") for name in getattr(job, kind)}
    assert set(re.findall(r"\$\{\{(.*?)}}", job.command)) == named


def test_its_command_trains_under_azuremls_variables(tmp_path):
    write_jsonl(tmp_path / "mounted data/a.jsonl", [f"document {n} " * n for n in range(1, 40)])
    settings = ["data.sources={a.jsonl:1}", "steps=4", "eval=none"]
    fit(debug_config(tmp_path / "here", *settings, f"data.root_dir={tmp_path}/mounted data"))
    azure = ["launcher=azureml", "launcher.nodes=2", f"launcher.inputs.data.root_dir={DATA}"]
    file = bl.launch(debug_config(tmp_path / "sent", *settings, *azure)).log

    job = load_job(file)
    code = shutil.copytree(file.parent / job.code, tmp_path / "uploaded")
    line = job.command.replace("${{inputs.data_root_dir}}", f"{tmp_path}/mounted data")
    line = line.replace("${{outputs.run}}", f"{tmp_path}/output")
    line = line.replace("${{outputs.cache}}", f"{tmp_path}/the cache")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared = os.environ | job.environment_variables | meeting | {"PYTHONPATH": ""}
    shared |= {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "PATH": str(Path(sys.executable).parent)}
    ranks = [
        subprocess.Popen(line, shell=True, cwd=code, env=shared | {"RANK": n, "NODE_RANK": n})
        for n in "01"
    ]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    assert column(tmp_path / "output") == pytest.approx(column(tmp_path / "here"), abs=1e-4)
    indexes = sorted(tmp_path.glob("the cache/*/indexes"))
    assert [folder.parent.name for folder in indexes] == ["node0", "node1"]


def test_a_file_has_the_same_name_under_each_jobs_mount(tmp_path, monkeypatch):
    monkeypatch.setenv(mounts.DATA_ADDRESS, DATA)
    for job in ("first", "second"):
        monkeypatch.setenv(mounts.DATA_MOUNT, f"{tmp_path}/{job}")
        assert mounts.lasting_name(tmp_path / job / "web/a.jsonl") == f"{DATA}/web/a.jsonl"
    assert mounts.lasting_name(tmp_path / "a.jsonl") == f"{tmp_path}/a.jsonl"


def test_a_users_own_cache_and_mount_settings_stay(tmp_path):
    own = {"BYTELATENT_CACHE": "/scratch", "DATASET_MOUNT_ATTRIBUTE_CACHE_TTL": "5"}
    settings = [f"launcher.env.{name}={value}" for name, value in own.items()]
    job = load_job(bl.launch(debug_config(tmp_path, "launcher=azureml", *settings)).log)
    assert job.environment_variables.items() >= own.items()
    assert (list(job.outputs), job.command.split()[0]) == (["run"], "python")


def test_a_layout_that_cannot_work_is_refused_here(tmp_path):
    with pytest.raises(bl.UserError, match="does not divide among 3 ranks"):
        bl.launch(debug_config(tmp_path, "launcher=azureml", "launcher.nodes=3"))
