"""What a run was made with."""

import platform
import subprocess
import sys
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from typing import Any

from bytelatent.core.host import IMPORT_ROOT, usable_cores


def describe_environment(device: str, ranks: int) -> dict[str, Any]:
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": sys.argv,
        "code": {"revision": _git("rev-parse", "HEAD"), "diff": _git("diff", "HEAD")},
        "hardware": {
            "device": device,
            "ranks": ranks,
            "cores": usable_cores(),
            "platform": platform.platform(),
        },
        "python": platform.python_version(),
        "packages": _package_versions(),
    }


@cache
def _package_versions() -> dict[str, str]:
    listed = (distribution.metadata for distribution in metadata.distributions())
    # The first on the path is the one that is imported.
    versions = {each["Name"]: each["Version"] for each in [*listed][::-1] if "Name" in each}
    return dict(sorted(versions.items()))


def _git(*arguments: str) -> str | None:
    """None outside a checkout. An installed copy is told by its version among the packages."""
    if not (IMPORT_ROOT / ".git").exists():
        return None
    try:
        output = subprocess.check_output(
            ["git", *arguments], cwd=IMPORT_ROOT, stderr=subprocess.DEVNULL
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return output.decode(errors="replace").removesuffix("\n" if "rev-parse" in arguments else "")
