"""A plugin that kills a rank."""

import os
import signal
from pathlib import Path

import bytelatent as bl


@bl.register_callback("crash")
class Crash(bl.Callback):
    """At each of `steps` once, or without a folder for its `marks`, every time."""

    def __init__(self, steps, marks=None):
        self._steps, self._marks = steps, marks

    def after_step(self, loop):
        if loop.step not in self._steps or loop.world.rank != loop.world.size - 1:
            return
        if self._marks:
            if (mark := Path(self._marks, f"crashed-{loop.step}")).exists():
                return
            mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
