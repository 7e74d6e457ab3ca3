"""What a run was made with."""

import os
import platform
import sys
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from typing import Any

from bytelatent.system.host import code_revision, usable_cores


def describe_environment(device: str, ranks: int, parameters: int) -> dict[str, Any]:
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": sys.argv,
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "code": code_revision(),
        "parameters": parameters,
        "hardware": {
            "device": device,
            "ranks": ranks,
            "cores": usable_cores(),
            "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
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
