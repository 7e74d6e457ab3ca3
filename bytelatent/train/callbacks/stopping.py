"""Ways for a run to end early."""

import math
import time

from bytelatent.train.config import StopConfig
from bytelatent.train.loop import Callback, Loop


class PlannedStop(Callback):
    def __init__(self, config: StopConfig, seconds_spent: float = 0.0) -> None:
        self._every = config.every_steps
        self._deadline = time.monotonic() + 60 * (config.after_minutes or math.inf) - seconds_spent

    def before_step(self, loop: Loop) -> None:
        is_due = self._every is not None and (loop.step + 1) % self._every == 0
        loop.stop_requested |= is_due or time.monotonic() >= self._deadline
