"""Leaves word of the step that is under way, for whoever finds the run crashed."""

import os
from pathlib import Path

from bytelatent.train.loop import Callback, Loop


class StepMark(Callback):
    def __init__(self, file: Path) -> None:
        self._file = file
        self._is_done = False

    def before_step(self, loop: Loop) -> None:
        # It is overwritten in place, so that a kill never leaves it empty. Closing it each time
        # sends it to a shared disk.
        descriptor = os.open(self._file, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.write(descriptor, f"{loop.step + 1:20}".encode())
        finally:
            os.close(descriptor)

    def after_step(self, loop: Loop) -> None:
        self._is_done = loop.is_over

    def close(self) -> None:
        if self._is_done:
            self._file.unlink(missing_ok=True)
