"""Locks that tell other processes that their holder is alive, on network file systems too.

NFS turns `flock` into a lock on a range of bytes. A shared one then needs a file that is open for
reading, and an exclusive one a file that is open for writing. See flock(2), "NFS details".
"""

import errno
import fcntl
from pathlib import Path
from typing import IO

# SMB reports a lock that is taken as EACCES.
_TAKEN = (errno.EAGAIN, errno.EACCES)
# Lustre without its flock option gives ENOSYS, and NFS without its lock daemon ENOLCK.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def hold(path: Path, shared: bool = False) -> IO[bytes] | None:
    """Waits for the lock, which lasts until every copy of the returned file is closed.

    Returns None on a file system that has no locks.
    """
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
    except OSError as error:
        file.close()
        if error.errno in _UNSUPPORTED:
            return None
        raise
    return file


def is_held(path: Path, shared: bool = False) -> bool:
    """`shared` says how its holders take it. False where the file is gone or cannot tell."""
    # A shared lock is enough to find an exclusive one. Two processes that look at once then do
    # not take each other for the holder, and neither needs the right to write.
    mode, probe = ("r+b", fcntl.LOCK_EX) if shared else ("rb", fcntl.LOCK_SH)
    try:
        file = path.open(mode)
    except OSError:
        return False
    with file:
        try:
            fcntl.flock(file, probe | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno in _TAKEN
    return False
