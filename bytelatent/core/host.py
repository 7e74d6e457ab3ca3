"""Facts and settings of this process's machine."""

import ctypes
import os
import platform
import resource
import sys
from pathlib import Path

# The folder from which `bytelatent` is imported: a checkout, or site-packages.
IMPORT_ROOT = Path(__file__).parents[2]


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def own_rank() -> int:
    return int(os.environ.get("RANK", 0))


def python_path() -> str:
    """The PYTHONPATH with which a child process imports what this one does."""
    paths = [os.path.abspath(path) for path in sys.path]
    return os.pathsep.join(dict.fromkeys([*paths, str(IMPORT_ROOT)]))


def peak_resident_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def keep_freed_memory() -> None:
    """Stops glibc from unmapping large tensors, whose pages would fault in again at every step."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold = -1, -3
        for option in (m_trim_threshold, m_mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**31 - 1)
