"""Storage that each job finds at another path, as AzureML mounts it."""

import os
from pathlib import Path

# Where this job has the data, and the address of what is mounted there.
DATA_MOUNT, DATA_ADDRESS = "BYTELATENT_DATA_MOUNT", "BYTELATENT_DATA_ADDRESS"


def lasting_name(path: Path) -> str:
    """Names a file alike in every job, so that the cache knows it again."""
    path = path.resolve()
    mount, address = os.environ.get(DATA_MOUNT), os.environ.get(DATA_ADDRESS)
    if mount and address and path.is_relative_to(root := Path(mount).resolve()):
        return f"{address.rstrip('/')}/{path.relative_to(root)}"
    return str(path)
