"""The start and the end of a rank that submitit runs."""

import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from bytelatent.core.errors import UserError, explaining_file_errors
from bytelatent.system import signals
from bytelatent.system.ranks import variables_of_local_rank


def run_task(function: Callable[[], None]) -> None:
    """Takes signals and failures back from submitit, which would leave them to rank 0 alone."""
    import submitit

    for number in (*signals.FROM_A_SCHEDULER, signal.SIGCONT):
        signal.signal(number, signal.SIG_DFL)
    job = submitit.JobEnvironment()
    if job.num_tasks > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
        if job.cluster == "local":
            meeting = job.paths.folder / f".meeting-{job.job_id}"
            os.environ.update(variables_of_local_rank(job.global_rank, job.num_tasks, str(meeting)))
    with failing_hard():
        function()


@contextmanager
def failing_hard() -> Iterator[None]:
    """Hydra's launcher swallows a rank's exception, and a clean exit may wait for lost peers."""
    try:
        with explaining_file_errors():
            yield
    except UserError as error:
        sys.stderr.write(f"error: {error}\n")
        exit_now(2)
    except KeyboardInterrupt:
        exit_now(130)
    except Exception:
        sys.stderr.write(traceback.format_exc())
        exit_now(1)


def exit_now(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
