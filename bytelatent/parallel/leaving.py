"""Ends a rank's part in its process groups, so that the interpreter can exit."""

import time
from contextlib import suppress

import psutil
import torch.distributed as dist

_GLOO_WORKER = "pt_gloo_runloop"
_MOST_SECONDS = 5.0


def leave_process_groups() -> None:
    """A worker thread of gloo frees a collective's tensors only after it has reported the result.
    That takes the GIL, and a thread that asks for it while Python shuts down aborts the process.
    Destroying a group does not end its threads while any mesh or `World` still refers to it."""
    if dist.is_initialized():
        dist.destroy_process_group()
    deadline = time.monotonic() + _MOST_SECONDS
    while _gloo_is_working() and time.monotonic() < deadline:
        time.sleep(0.01)


def _gloo_is_working() -> bool:
    for each in psutil.Process().threads():
        with suppress(psutil.NoSuchProcess):
            thread = psutil.Process(each.id)
            if thread.name() == _GLOO_WORKER and thread.status() == psutil.STATUS_RUNNING:
                return True
    return False
