"""Facts and settings of this process's machine."""

import ctypes
import importlib.util
import json
import logging
import os
import platform
import resource
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

# The folder from which `bytelatent` is imported: a checkout, or site-packages.
IMPORT_ROOT = Path(__file__).parents[2]
HYDRA_VERSION = "1.3"
REVISION_FILE = "bytelatent/revision.json"


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def conf_dir() -> Path:
    """`conf/` is inside the package once installed, and beside it in a checkout."""
    inside = IMPORT_ROOT / "bytelatent/conf"
    return inside if inside.is_dir() else IMPORT_ROOT / "conf"


def code_revision() -> dict[str, str | None]:
    """Of a checkout, or of the one that a snapshot copies. An install has only its version."""

    def git(*arguments: str) -> str | None:
        if (IMPORT_ROOT / ".git").exists():
            with suppress(OSError, subprocess.CalledProcessError):
                command = ["git", "-C", str(IMPORT_ROOT), *arguments]
                return subprocess.check_output(command, stderr=subprocess.DEVNULL).decode(
                    errors="replace"
                )
        return None

    if (IMPORT_ROOT / REVISION_FILE).exists():
        return json.loads((IMPORT_ROOT / REVISION_FILE).read_bytes())
    revision = git("rev-parse", "HEAD")
    return {"revision": revision and revision.strip(), "diff": git("diff", "HEAD")}


def python_path() -> str:
    """The PYTHONPATH with which a child process imports what this one does."""
    paths = [os.path.abspath(path) for path in sys.path]
    return os.pathsep.join(dict.fromkeys([*paths, str(IMPORT_ROOT)]))


def import_quietly(name: str) -> bool:
    """Whether it is installed. torchao warns of every kernel that this machine cannot load."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        return importlib.util.find_spec(name) is not None and bool(importlib.import_module(name))
    finally:
        logging.disable(before)


def peak_resident_bytes() -> int:
    if (status := Path("/proc/self/status")).exists():  # getrusage's is inherited from the parent
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def forget_resident_peak() -> None:
    """Where Linux lets it. What earlier work has freed is given back first."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def keep_freed_memory() -> None:
    """Stops glibc from unmapping large tensors, whose pages would fault in again at every step."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold = -1, -3
        for option in (m_trim_threshold, m_mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**31 - 1)
