"""Installs as a user's are: into an empty environment, with the newest or oldest versions."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import bytelatent as bl
from tests.apps.requirements import install_requires
from tests.helpers import ROOT, column, fit

pytestmark = pytest.mark.slow
PLUGIN = [f"plugins=['{ROOT}/examples/lion.py']", "optim.name=lion"]
EXPERIMENT = ["+experiment=large_lm", "+scale=tiny", *PLUGIN]


def call(*command, cwd):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # With an empty cache, the install has to build its own corpus and train its own tokenizer.
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Each process would compile torch anew.
    variables["BYTELATENT_CACHE"] = str(cwd / "cache")
    subprocess.run(command, cwd=cwd, env=variables, check=True)


def as_wheel(source):
    """Built from the source distribution, so a file that either leaves out is missed."""
    call(sys.executable, "-m", "build", "--outdir", "dist", cwd=source)
    [wheel] = source.glob("dist/*.whl")
    return wheel


def as_git_url(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    call("git", "init", "--quiet", cwd=source)
    call("git", "add", ".", cwd=source)
    call("git", *author, "commit", "--quiet", "--message=Test", cwd=source)
    return f"git+file://{source}"


def files_in(folder):
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in files if "__pycache__" not in path.parts}


@pytest.fixture
def environment(tmp_path):
    """Removed afterwards, since pip's torch brings several gigabytes of CUDA libraries."""
    folder = tmp_path / "venv"
    call(sys.executable, "-m", "venv", folder, cwd=tmp_path)
    yield folder
    shutil.rmtree(folder)


def oldest_versions():
    """With the newest indirect ones that suit them, for which pip would search for an hour."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "--resolution=lowest-direct", "-"]
    wanted = "\n".join(map(str, install_requires()))
    return re.findall(r"(?m)^\S+==\S+", subprocess.check_output(command, input=wanted, text=True))


@pytest.mark.parametrize("age", ["newest", pytest.param("oldest", marks=pytest.mark.exhaustive)])
def test_an_install_into_an_empty_environment_trains_and_evaluates(age, environment, tmp_path):
    """Both packages ask for the same dependencies, so the second finds those of the first."""
    pins = oldest_versions() if age == "oldest" else []
    for package in (as_git_url, as_wheel):
        (folder := tmp_path / package.__name__).mkdir()
        assert_installs_and_trains(package, pins, environment, folder)
        call(environment / "bin/pip", "uninstall", "--quiet", "--yes", "bytelatent", cwd=folder)


def assert_installs_and_trains(package, pins, environment, tmp_path):
    source, python = tmp_path / "source", environment / "bin/python"
    left_out = shutil.ignore_patterns(".*", "runs", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, ignore=left_out)
    install = ["-m", "pip", "install", "--quiet", "--no-compile"]
    call(python, *install, package(source), *pins, cwd=tmp_path)

    [installed] = environment.glob("lib/*/site-packages/bytelatent")
    assert files_in(source / "bytelatent") - files_in(installed) == set()
    assert files_in(source / "conf") - files_in(installed / "conf") == set()
    shutil.rmtree(source)

    call(python, "-m", "apps.train", *EXPERIMENT, cwd=tmp_path)
    run = bl.Run(tmp_path / "runs/large_lm_tiny")
    assert set(run.evals["metric"]) == {"loss", "bits_per_byte", "acc", "exact_match"}

    pinned = tmp_path / "with_the_pinned_packages"
    fit(bl.load_config([*EXPERIMENT, "eval.enabled=false", f"dump_dir='{pinned}'"]))
    assert column(run.path) == pytest.approx(column(pinned), abs=1e-5)
