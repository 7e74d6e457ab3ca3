"""Tells whoever is waiting that a command is still at work."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from bytelatent.system.ranks import is_main_process

_LONGEST_SILENCE = 8.0  # seconds
_last_output = 0.0


def note_output() -> None:
    global _last_output
    _last_output = time.monotonic()


@contextmanager
def breaking_silence(activity: str) -> Iterator[None]:
    """Within it, a line such as "Still working" goes to standard error if nothing else shows."""
    if not is_main_process():
        yield
        return
    has_ended, start = threading.Event(), time.monotonic()

    def speak_when_due() -> None:
        while not has_ended.wait(max(0.0, _last_output + _LONGEST_SILENCE - time.monotonic())):
            if time.monotonic() >= _last_output + _LONGEST_SILENCE:
                note_output()
                with suppress(OSError, ValueError):  # A closed stream is no reason to stop work.
                    sys.stderr.write(f"Still {activity}, after {_last_output - start:.0f} s.\n")

    note_output()
    speaker = threading.Thread(target=speak_when_due, daemon=True)
    speaker.start()
    try:
        yield
    finally:
        has_ended.set()
        speaker.join()
