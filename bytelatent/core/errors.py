"""Errors that the user can mend."""

import difflib
import errno
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# What the file system may refuse to any command -> the remedy.
_REMEDIES = {
    errno.ENOSPC: "Make room on that disk, and run the command again.",
    errno.EDQUOT: "Make room within your quota, and run the command again.",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or write to another disk.",
    errno.ENAMETOOLONG: "Choose a shorter name: most disks allow 255 bytes.",
    errno.EROFS: "Choose a place that you can write.",
    errno.EACCES: "Change its permissions, or choose another place.",
    errno.ENOTDIR: "A file stands where a folder is needed. Move it, or choose another place.",
    errno.EISDIR: "A folder stands where a file is needed. Move it, or choose another place.",
    errno.ELOOP: "Mend the link, which leads back to itself.",
}

# It opens the message of a run that has diverged, by which others know such a run.
DIVERGED = "Training has diverged"


class UserError(Exception):
    """A mistake in a config, a file or a command. The message names the cause and the remedy."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence with the nearest choice and a space before it, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


@contextmanager
def explaining_file_errors() -> Iterator[None]:
    """A full disk or a name that is too long is for the user to mend, wherever it is met."""
    try:
        yield
    except OSError as error:
        if error.errno not in _REMEDIES:
            raise
        place = error.filename or ("the standard output" if _drop_stuck_output() else "a file")
        raise UserError(f"Cannot use {place}: {error.strerror}. {_REMEDIES[error.errno]}") from None


def _drop_stuck_output() -> bool:
    """Says whether the standard output takes nothing. Python would try again as it exits."""
    try:
        sys.stdout.flush()
        os.write(sys.stdout.fileno(), b"")
    except OSError as error:
        if error.errno in _REMEDIES:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return True
    return False
