"""An export appears whole or not at all, and touches nothing of the user's."""

import errno
import fcntl
import os
import signal
import subprocess
import sys

import pytest

from bytelatent.core.errors import UserError
from bytelatent.pretrained.export_folder import writing_folder
from tests.helpers import ROOT

KILLED = """
import os, pathlib, sys
from bytelatent.pretrained.export_folder import writing_folder
with writing_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "model.safetensors").write_text("half")
    os.kill(os.getpid(), int(sys.argv[2]))
"""


def write(out):
    with writing_folder(out) as folder:
        (folder / "config.json").write_text("whole")


def kill_an_export(out, number):
    return subprocess.run(
        [sys.executable, "-c", KILLED, out, str(int(number))], cwd=ROOT
    ).returncode


def contents(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_a_failure_removes_the_folders_that_it_made_and_no_others(tmp_path):
    (tmp_path / "mine").mkdir()
    with (
        pytest.raises(UserError, match="No space"),
        writing_folder(tmp_path / "mine/new/sub/model"),
    ):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert contents(tmp_path) == ["mine"]


def test_a_terminated_export_cleans_up(tmp_path):
    assert kill_an_export(tmp_path / "new/out", signal.SIGTERM) == 128 + signal.SIGTERM
    assert contents(tmp_path) == []


@pytest.mark.parametrize("exists", [False, True])
def test_the_next_export_clears_away_a_killed_ones_folder(exists, tmp_path):
    out = tmp_path / "a[1]"
    if exists:
        out.mkdir()
    kill_an_export(out, signal.SIGKILL)
    assert list(tmp_path.rglob("model.safetensors"))
    write(out)
    assert contents(tmp_path) == ["a[1]", "a[1]/config.json"]


def test_a_folder_that_only_looks_unfinished_is_named_and_kept(tmp_path, caplog):
    (mine := tmp_path / ".out.20240131").mkdir()
    (mine / "model.safetensors").write_text("mine")
    write(tmp_path / "out")
    assert (mine / "model.safetensors").read_text() == "mine"
    assert str(mine) in caplog.text


def test_a_running_exports_folder_is_left_alone(tmp_path):
    with writing_folder(tmp_path / "out") as folder:
        (folder / "config.json").write_text("first")
        with pytest.raises(UserError, match="Another export is writing"):
            write(tmp_path / "out")
    assert (tmp_path / "out/config.json").read_text() == "first"


@pytest.mark.parametrize("exists", [False, True])
def test_what_the_user_writes_meanwhile_is_kept(exists, tmp_path):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    with pytest.raises(UserError, match="exists already"), writing_folder(out) as folder:
        (folder / "config.json").write_text("ours")
        out.mkdir(exist_ok=True)
        (out / "config.json").write_text("mine")
    assert contents(tmp_path) == ["out", "out/config.json"]
    assert (out / "config.json").read_text() == "mine"


def test_a_failure_while_an_empty_folder_is_filled_leaves_it_empty(tmp_path, monkeypatch):
    rename = os.rename

    def rename_all_but_the_config(source, target):
        if os.path.basename(target) == "config.json":
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        rename(source, target)

    monkeypatch.setattr(os, "rename", rename_all_but_the_config)
    with pytest.raises(UserError, match="quota"), writing_folder(tmp_path) as folder:
        for name in ("config.json", "model.safetensors", "tokenizer_config.json"):
            (folder / name).write_text("whole")
    assert contents(tmp_path) == []


def test_an_empty_folder_behind_a_link_is_filled_in_place(tmp_path):
    (volume := tmp_path / "volume").mkdir()
    (tmp_path / "out").symlink_to(volume)
    before = volume.stat().st_ino
    write(tmp_path / "out")
    assert (contents(volume), volume.stat().st_ino) == (["config.json"], before)


def test_a_file_system_without_locks_takes_exports(tmp_path, monkeypatch):
    def flock(file, operation):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    write(tmp_path / "out")
    assert contents(tmp_path) == ["out", "out/config.json"]
