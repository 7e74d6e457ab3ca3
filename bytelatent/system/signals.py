"""Holds back the signals that end a process, until it has saved its work."""

import logging
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

logger = logging.getLogger(__name__)

FROM_A_SCHEDULER = (signal.SIGTERM, signal.SIGUSR2)
ALL = (signal.SIGINT, *FROM_A_SCHEDULER)

# Those that are being held. Like the handlers, this belongs to the whole process.
received: list[int] = []


@contextmanager
def holding(numbers: Sequence[int]) -> Iterator[None]:
    """What is still in `received` at the end acts then, unless an outer block holds it too."""
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    ours = [number for number in numbers if signal.getsignal(number) is not _hold]
    handlers = {number: signal.signal(number, _hold) for number in ours}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        released = [number for number in received if number in ours]
        received[:] = [number for number in received if number not in ours]
    if released:
        signal.raise_signal(released[0])


@contextmanager
def postponing_interrupt() -> Iterator[None]:
    """Ctrl-C acts once the block is over, unless it is pressed twice."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    presses: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if presses:
            raise KeyboardInterrupt
        presses.append(number)

    handler = signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if presses:
        signal.raise_signal(signal.SIGINT)


def _hold(number: int, frame: FrameType | None) -> None:
    if number == signal.SIGINT and number in received:
        raise KeyboardInterrupt
    if not received:
        hint = " Ctrl-C again stops at once." if number == signal.SIGINT else ""
        logger.warning("%s: stopping once a step is saved.%s", signal.Signals(number).name, hint)
    received.append(number)
