"""A job finds in the hub's cache all that it needs, once the hub is out of reach."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import datasets
import pytest
from huggingface_hub import constants

import bytelatent as bl
from bytelatent.launchers.slurm import Request
from bytelatent.run.fetching import fetch_for, fetch_model
from tests.helpers import column, debug_config, fit
from tests.pretrained.families import random_model

NAME, COMMIT = "lab/model", "a" * 40
TUNING = [f"init_from={NAME}", "data.tokenizer.name=bytes", "data.load_async=false", "eval=none"]


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's API as it takes to download one model."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        files = {file.name: file.read_bytes() for file in self.server.model.iterdir()}
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        name = self.path.rpartition("/")[2]
        if "/resolve/" in self.path:
            content = files[name]
        elif "/tree/" in self.path:
            listing = [{"path": n, "size": len(files[n]), "oid": hashes[n]} for n in files]
            content = json.dumps([each | {"type": "file"} for each in listing]).encode()
        else:
            siblings = [{"rfilename": each} for each in files]
            content = json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashes.get(name, "none"))
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Gives a function that takes the network away, or brings it back."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.model = tmp_path / "served"
    random_model("llama").save_pretrained(server.model)
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", address)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        yield lambda is_reachable: monkeypatch.setattr(
            constants, "HF_HUB_OFFLINE", not is_reachable
        )
        server.shutdown()


@pytest.fixture
def submitted(monkeypatch):
    """The names of the jobs that SLURM would have been given."""
    names = []

    def submit(request, *_):
        names.append(request.name)
        raise InterruptedError

    monkeypatch.setattr(Request, "check", lambda _: None)
    monkeypatch.setattr(Request, "submit", submit)
    return names


def tuning(folder, *overrides):
    return debug_config(folder, *TUNING, "steps=2", *overrides)


def test_weights_are_there_before_the_job_is_submitted(hub, submitted, tmp_path):
    with pytest.raises(InterruptedError):
        bl.launch(tuning(tmp_path / "run", "launcher=slurm"))
    hub(is_reachable=False)
    fit(tuning(tmp_path / "run"))
    assert len(column(tmp_path / "run")) == 2


def test_the_base_of_adapters_is_fetched_into_another_clusters_cache(hub, tmp_path):
    run, weights = tmp_path / "run", "hub/*/snapshots/*/model.safetensors"
    fit(tuning(run, "lora.rank=2", "stop.every_steps=1"))
    shutil.rmtree(tmp_path / "hub")
    fetch_model(str(run))
    assert list(tmp_path.glob(weights))

    shutil.rmtree(tmp_path / "hub")
    fetch_for([tuning(run, "lora.rank=2")])
    hub(is_reachable=False)
    fit(tuning(run, "lora.rank=2"))
    assert len(column(run)) == 2


@pytest.fixture
def loaded(monkeypatch):
    """The data sets that were asked of a hub which is out of reach."""
    names = []

    def load_dataset(path, **_):
        names.append(path)
        raise ConnectionError("no network")

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return names


def test_a_task_whose_data_cannot_be_had_keeps_the_job_back(loaded, submitted, tmp_path):
    config = debug_config(tmp_path / "run", "launcher=slurm", "eval.harness.tasks=[piqa]")
    with pytest.raises(bl.UserError, match=r"(?s)Cannot load the task piqa.*eval\.data_dir"):
        bl.launch(config)
    assert (len(loaded), submitted, list(tmp_path.iterdir())) == (1, [], [])


@pytest.mark.parametrize(
    "setting", ["launcher.env.HF_HOME=/shared", "launcher.setup=['export HF_HOME=/shared']"]
)
def test_nothing_is_fetched_into_a_cache_that_the_job_does_not_read(
    setting, loaded, tmp_path, caplog, monkeypatch
):
    config = debug_config(tmp_path, "launcher=slurm", "eval.harness.tasks=[piqa]", setting)
    fetch_for([config, config])
    assert (loaded, caplog.text.count("sets HF_HOME for the job alone")) == ([], 1)
    monkeypatch.setenv("HF_HOME", "/shared")
    with pytest.raises(bl.UserError, match="Cannot load the task piqa"):
        fetch_for([config])
