"""Packs lanes in a background process.

It is a plain subprocess rather than one of multiprocessing's, so it imports neither torch nor the
user's script, needs no `__main__` guard, and ends when its pipe closes, also after a SIGKILL.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Generator, Mapping
from contextlib import suppress
from itertools import count

from bytelatent.core.errors import UserError
from bytelatent.data.lane_states import LaneState
from bytelatent.data.lanes import Lane, Mixture, OpenDocuments, Packed
from bytelatent.system.host import python_path
from bytelatent.system.signals import FROM_A_SCHEDULER

# For one update: lane -> its row, and its state after that row.
Rows = dict[int, tuple[Packed, LaneState]]


def pack(
    mixture: Mixture, states: Mapping[int, LaneState], done: int, first: int = 0
) -> Generator[Rows, None, None]:
    """Goes on after `done` global batches, with the lane number `first`."""
    config, documents = mixture.config, OpenDocuments(mixture)
    lanes = {number: Lane(documents, number, state) for number, state in states.items()}
    for batches in count(done):
        shares, due = mixture.shares_after(batches), config.lanes_after(batches, first)
        yield {n: (lanes[n].next_row(shares), lanes[n].state) for n in due if n in lanes}
        first = (first + len(due)) % config.rows_per_update


class Worker:
    """Yields what `pack` does, up to `ahead` updates early."""

    def __init__(
        self,
        mixture: Mixture,
        states: Mapping[int, LaneState],
        done: int,
        ahead: int,
        first: int = 0,
    ) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": python_path(), "OPENBLAS_NUM_THREADS": "1"},
            process_group=0,  # Ctrl-C is the trainer's to handle
        )
        assert self._process.stdin and self._process.stdout
        self._output = self._process.stdout
        with suppress(BrokenPipeError), self._process.stdin as job:  # `next` reports an early death
            pickle.dump((mixture, states, done, ahead, first), job)

    def __next__(self) -> Rows:
        try:
            rows = pickle.load(self._output)
        except (EOFError, pickle.UnpicklingError):
            raise UserError(
                f"A data worker ended with status {self._process.wait()}, perhaps for lack of "
                "memory. Run the command again to resume; data.prefetch_size lowers its needs."
            ) from None
        if isinstance(rows, Exception):
            raise rows
        return rows

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._output.close()


def _serve() -> None:
    parent = os.getppid()
    # A scheduler signals every process of a job, and the trainer needs rows until it has stopped.
    for number in FROM_A_SCHEDULER:
        signal.signal(number, signal.SIG_IGN)
    output = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a stray print must not enter the pipe
    mixture, states, done, ahead, first = pickle.load(sys.stdin.buffer)
    ready: queue.Queue[bytes] = queue.Queue(ahead)

    def produce() -> None:
        try:
            for rows in pack(mixture, states, done, first):
                ready.put(pickle.dumps(rows))
        except UserError as error:
            ready.put(pickle.dumps(error))
        except BaseException:  # a panic in a tokenizer is not an Exception
            ready.put(pickle.dumps(RuntimeError(f"In a data worker:\n{traceback.format_exc()}")))

    threading.Thread(target=produce, daemon=True).start()
    with suppress(BrokenPipeError):
        while os.getppid() == parent:
            with suppress(queue.Empty):
                output.write(ready.get(timeout=1))
                output.flush()
    os._exit(0)


if __name__ == "__main__":
    _serve()
