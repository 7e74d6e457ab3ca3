"""No NFS server is at hand, so `flock` is turned into a byte-range lock here, as NFS does."""

import errno
import fcntl
import struct
import subprocess
import sys

import pytest
from filelock import FileLock

from bytelatent.posttrain.remote import Desk
from bytelatent.run.status import claiming, is_being_written
from bytelatent.system import locks
from bytelatent.system.run_folder import RunFolder

_KINDS = {fcntl.LOCK_SH: fcntl.F_RDLCK, fcntl.LOCK_EX: fcntl.F_WRLCK, fcntl.LOCK_UN: fcntl.F_UNLCK}


def flock_as_on_nfs(file, operation):
    """The kernel then checks how the file was opened. The lock still belongs to the open file."""
    command = fcntl.F_OFD_SETLK if operation & fcntl.LOCK_NB else fcntl.F_OFD_SETLKW
    fcntl.fcntl(file, command, struct.pack("hhqqi4x", _KINDS[operation & ~fcntl.LOCK_NB], *[0] * 4))


@pytest.fixture(params=["local", "nfs"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "nfs":
        monkeypatch.setattr(fcntl, "flock", flock_as_on_nfs)
    return RunFolder(tmp_path)


def test_a_claim_lasts_as_long_as_the_process_that_inherits_it(folder):
    with claiming([folder, folder]) as claims:
        waiting = [sys.executable, "-c", "import sys; sys.stdin.read()"]
        child = subprocess.Popen(waiting, stdin=subprocess.PIPE, pass_fds=claims)
    with child:
        assert is_being_written(folder)
    assert not is_being_written(folder)


def test_a_trainers_lock_shows_but_another_onlookers_does_not(folder):
    folder.create()
    with FileLock(folder.lock):
        assert is_being_written(folder)
    with locks.hold(folder.lock, shared=True):
        assert not is_being_written(folder)


def test_a_sampling_job_sees_its_trainer_go(folder):
    desk = Desk(folder.path)
    with locks.hold(desk.presence):
        assert not desk.is_deserted()
    assert desk.is_deserted()
    desk.presence.unlink()
    assert desk.is_deserted()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_takes_no_claim(number, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(number, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with claiming([RunFolder(tmp_path)]) as claims:
        assert (claims, is_being_written(RunFolder(tmp_path))) == ([], False)
