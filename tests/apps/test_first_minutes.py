"""What a new user meets first: the install, waits, missing data and --help."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import bytelatent as bl
from apps import train
from bytelatent.config.commands import load_prepare_command
from bytelatent.preparation.inputs import name_of
from bytelatent.run.preflight import preflight
from bytelatent.system import silence
from tests.apps.requirements import install_requires
from tests.helpers import ROOT

# It stands in for every interpreter: it makes a venv of itself, and notes its calls.
FAKE_PYTHON = """#!/bin/bash
echo "$*" >>"$CALLS"
if [ "$2" = venv ]; then mkdir -p "$3/bin" && cp "$0" "$3/bin/python"; fi
if [ -n "$FAILS" ] && [[ "$*" =~ $FAILS ]]; then echo "No matching distribution"; exit 1; fi
"""


def needed_by_the_library():
    waiting, seen = install_requires(), set()
    while waiting:
        wanted = waiting.pop()
        for extra in ["", *wanted.extras]:
            if (entry := (canonicalize_name(wanted.name), extra)) not in seen:
                seen.add(entry)
                others = map(Requirement, metadata.requires(wanted.name) or [])
                waiting += [
                    r for r in others if not r.marker or r.marker.evaluate({"extra": extra})
                ]
    return {name for name, _ in seen}


def test_the_quickstarts_packages_are_those_that_the_library_needs():
    first, rest = (
        {canonicalize_name(name) for name in re.findall(r"(?m)^(\S+)==", part)}
        for part in (ROOT / "requirements.txt").read_text().split("\n\n")
    )
    assert first == needed_by_the_library() & (first | rest)


@pytest.fixture
def script(tmp_path):
    """Runs a script of a fresh checkout, and returns its result and its calls of pip."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts", ignore=shutil.ignore_patterns("bench"))
    shutil.copy(ROOT / "requirements.txt", tmp_path)
    (python := tmp_path / "python").write_text(FAKE_PYTHON)
    python.chmod(0o755)

    def run(name, **variables):
        (calls := tmp_path / "calls").write_text("")
        variables |= {"PATH": os.environ["PATH"], "PYTHON": str(python), "CALLS": str(calls)}
        command = tmp_path / "scripts" / name
        result = subprocess.run(command, env=variables, capture_output=True, text=True)
        return result, [line for line in calls.read_text().splitlines() if "-m pip" in line]

    return run


def test_the_test_script_adds_to_what_the_quickstart_installed(script, tmp_path):
    installed = tmp_path / ".venv/installed.txt"
    assert script("quickstart", TORCH_BUILD="cuda")[0].returncode == 0
    assert "lm_eval==" in installed.read_text() and "pytest==" not in installed.read_text()
    assert len(script("test", TORCH_BUILD="cuda")[1]) == 1 and "pytest==" in installed.read_text()
    assert script("quickstart")[1] == script("test")[1] == []


@pytest.mark.parametrize(("fails", "tries"), [("", 1), (r"deps torch", 2), (r"\+cpu", 2)])
def test_a_cpu_build_of_torch_is_sought_first_among_pips_own_sources(script, fails, tries):
    result, calls = script("quickstart", TORCH_BUILD="cpu", FAILS=fails)
    assert [call.endswith("+cpu") for call in calls] == [True] * tries + [False]
    assert "--index-url" not in calls[0] and result.returncode == 0
    assert ("Found no CPU build" in result.stderr) == (fails == r"\+cpu")


def test_a_failed_install_says_why_and_is_tried_again(script):
    result, _ = script("quickstart", TORCH_BUILD="cuda", FAILS="-r ")
    assert result.returncode == 1 and "No matching distribution" in result.stderr
    assert len(script("quickstart", TORCH_BUILD="cuda")[1]) == 1


def test_a_silent_wait_is_broken_until_it_ends(monkeypatch, capsys):
    monkeypatch.setattr(silence, "_LONGEST_SILENCE", 0.01)
    said = ""
    with silence.breaking_silence("indexing"):
        while said.count("Still indexing, after") < 2:
            time.sleep(0.01)
            said += capsys.readouterr().err
    capsys.readouterr()
    time.sleep(0.05)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("experiment", "count"), [("large_lm", 2), ("blt_entropy", 1)])
def test_missing_public_data_comes_with_the_commands_that_fetch_it(
    experiment, count, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    config = bl.load_config([f"+experiment={experiment}", "data.root_dir='my data (new)'"])
    with pytest.raises(bl.UserError) as error:
        preflight(config, 8)
    lines = re.findall(r"(?m)^  python -m apps.prepare (.*)", str(error.value))
    data, *tokenizers = commands = [load_prepare_command(shlex.split(line)) for line in lines]
    assert len(commands) == count and data.root_dir == "my data (new)"
    assert list(map(name_of, data.sources)) == list(config.data.sources)
    assert all(each.new_tokenizer.path == config.data.tokenizer.path for each in tokenizers)


def test_help_starts_with_ten_keys_that_work():
    shown = subprocess.check_output([sys.executable, "-m", "apps.train", "--help"], cwd=ROOT)
    assert b"optim.lr=" in b"".join(shown.splitlines()[:20])
    block = train.__doc__.split("\n\n")[1].splitlines()[1:]
    keys = [line.split()[0].strip("'") for line in block]
    config = bl.load_config([key for key in keys if not key.startswith("init_from=")])
    assert len(keys) == 10 and (config.name, config.launcher.name) == ("mine", "slurm")
