"""Ends a rank that hangs, and shows where it did."""

import faulthandler
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from bytelatent.system.run_folder import RunFolder

# Every rank dumps its stacks well before the first one ends, which makes a launcher kill the rest.
_DUMP_AT, _END_AT = 0.8, 0.95


class Watchdog:
    """With no time limit, as for a lone process, it does nothing."""

    def __init__(self, minutes: float | None, folder: RunFolder, rank: int) -> None:
        self._minutes, self._folder, self._rank = minutes, folder, rank
        self._timers = ExitStack()
        self._is_watching = False

    @contextmanager
    def watching(self, is_wanted: bool = True) -> Iterator[None]:
        """Within a block that watches, one that does not is a pause. Each starts the time anew."""
        was_watching = self._is_watching
        self._set(is_wanted)
        try:
            yield
        finally:
            self._set(was_watching)

    def _set(self, is_watching: bool) -> None:
        self._timers.close()
        self._is_watching = is_watching
        if not is_watching or self._minutes is None:
            return
        log = self._timers.enter_context(self._folder.log_of(self._rank).open("a"))
        # This one needs no lock of the interpreter's, which the hung thread may hold.
        faulthandler.dump_traceback_later(60 * self._minutes * _DUMP_AT, file=log)
        self._timers.callback(faulthandler.cancel_dump_traceback_later)
        timer = threading.Timer(60 * self._minutes * _END_AT, self._end)
        timer.start()
        self._timers.callback(timer.cancel)

    def _end(self) -> None:
        message = (
            f"A step has timed out (distributed.timeout_minutes={self._minutes:g}). Each rank's "
            f"stacks are at the end of its log in {self._folder.logs}: look for the odd one out."
        )
        try:
            print(f"error: {message}", file=sys.stderr, flush=True)
            self._folder.note_failure(self._rank, message)
        finally:
            os._exit(1)
