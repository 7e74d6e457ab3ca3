"""Ways for a run to end early."""

import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from bytelatent.train.config import StopConfig
from bytelatent.train.loop import Callback, Loop

logger = logging.getLogger(__name__)


class PlannedStop(Callback):
    def __init__(self, config: StopConfig) -> None:
        self._every = config.every_steps
        self._deadline = time.monotonic() + 60 * (config.after_minutes or math.inf)

    def before_step(self, loop: Loop) -> None:
        is_due = self._every is not None and (loop.step + 1) % self._every == 0
        loop.stop_requested |= is_due or time.monotonic() >= self._deadline


@contextmanager
def stopping_on_signals(loop: Loop) -> Iterator[None]:
    """Holds back SIGINT and SIGTERM until the loop has stopped and saved, then lets them act."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        loop.stop_requested = True
        logger.warning("Saving after the next step, then stopping. Ctrl-C again stops at once.")

    handlers = {number: signal.signal(number, hold) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
