"""Runs a user's rewards and environments, which may be slow, async, broken or stuck."""

import asyncio
import inspect
import os
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any, NamedTuple

from bytelatent.objectives.online_config import CallingConfig

Call = Callable[[], Any]

# An event loop that takes longer than this to do nothing is held by a call that never awaits.
_SECONDS_OF_A_STUCK_LOOP = 1.0
# A user's own code can raise anything. Ctrl-C is the one that must get through.
_ERRORS = (Exception, SystemExit, asyncio.CancelledError)
# The outcome of a call that was given up because another had failed.
UNFINISHED = object()


class Failure(NamedTuple):
    """Takes the place of what a call would have returned."""

    error: str
    """Its kind and its message, without any path of this machine."""
    description: str
    """For the user: what happened, and where."""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        frame = traceback.extract_tb(error.__traceback__)[-1]
        description = f"raised {error!r:.500} at {frame.filename}, line {frame.lineno},"
        return cls(f"{type(error).__name__}: {error}", description)

    @classmethod
    def of_timeout(cls, seconds: float) -> "Failure":
        return cls("TimeoutError", f"took longer than timeout_seconds={seconds:g}")


class _TimeIsUp(BaseException):
    """Not an `Exception`, so that the user's own handlers let it through."""


def call_all(
    calls: Sequence[Call], config: CallingConfig, stops_at_failure: bool = False
) -> list[Any]:
    """What each returns, awaited if need be, or its `Failure`.

    With `stops_at_failure`, the first failure leaves the calls that are still to come `UNFINISHED`.
    """
    seconds = config.timeout_seconds
    if (config.concurrency or 1) == 1 and threading.current_thread() is threading.main_thread():
        outcomes = _in_turn(calls, seconds, stops_at_failure)
    else:
        starts = {number: partial(_in_a_thread, call) for number, call in enumerate(calls)}
        outcomes = _at_once(starts, config.concurrency or 1, seconds, stops_at_failure)

    # So far, an async function has only made its coroutine.
    awaitables = {number: each for number, each in outcomes.items() if inspect.isawaitable(each)}
    outcomes = {number: each for number, each in outcomes.items() if number not in awaitables}

    def start_awaiting(number: int) -> Future[Any]:
        return _on_the_loop(awaitables.pop(number))

    if not (stops_at_failure and any(isinstance(each, Failure) for each in outcomes.values())):
        starts = {number: partial(start_awaiting, number) for number in awaitables}
        outcomes |= _at_once(starts, config.concurrency or len(starts), seconds, stops_at_failure)
    for never_started in awaitables.values():
        if inspect.iscoroutine(never_started):
            never_started.close()  # Python would warn of each, and bury the error.
    return [outcomes.get(number, UNFINISHED) for number in range(len(calls))]


def _in_turn(calls: Sequence[Call], seconds: float, stops_at_failure: bool) -> dict[int, Any]:
    """On the main thread, where a call may use signals itself, and a signal can break it off."""
    outcomes = {}
    for number, call in enumerate(calls):
        try:
            with _alarm_after(seconds):
                outcomes[number] = _attempt(call)
        except _TimeIsUp:
            outcomes[number] = Failure.of_timeout(seconds)
        if stops_at_failure and isinstance(outcomes[number], Failure):
            break
    return outcomes


@contextmanager
def _alarm_after(seconds: float) -> Iterator[None]:
    """A call may set a shorter alarm of its own. That goes to the handler that it expects."""
    deadline = time.monotonic() + seconds
    earlier_handler = signal.getsignal(signal.SIGALRM)

    def ring(number: int, frame: FrameType | None) -> None:
        if time.monotonic() < deadline and callable(earlier_handler):
            earlier_handler(number, frame)
        else:
            raise _TimeIsUp

    signal.signal(signal.SIGALRM, ring)
    # It rings again and again, in case a bare `except` swallows it.
    earlier_timer = signal.setitimer(signal.ITIMER_REAL, seconds, 1.0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *earlier_timer)
        if signal.getsignal(signal.SIGALRM) is ring:  # One that the call has installed stays.
            signal.signal(signal.SIGALRM, earlier_handler or signal.SIG_DFL)


def _attempt(call: Call) -> Any:
    try:
        return call()
    except _ERRORS as error:
        return Failure.of(error)


def _at_once(
    starts: Mapping[int, Callable[[], Future[Any]]],
    most: int,
    seconds: float,
    stops_at_failure: bool,
) -> dict[int, Any]:
    """Each call's time begins when it does. A coroutine is then cancelled, a thread left behind."""
    outcomes: dict[int, Any] = {}
    waiting = deque(starts)
    running: dict[Future[Any], tuple[int, float]] = {}  # with each one's number and deadline
    has_failure = False
    while (waiting or running) and not (stops_at_failure and has_failure):
        while waiting and len(running) < most:
            number = waiting.popleft()
            running[starts[number]()] = number, time.monotonic() + seconds
        first_deadline = min(deadline for _, deadline in running.values())
        wait(running, first_deadline - time.monotonic(), FIRST_COMPLETED)
        for future, (number, deadline) in list(running.items()):
            if future.done():
                outcomes[number] = future.result()
            elif time.monotonic() >= deadline:
                outcomes[number] = Failure.of_timeout(seconds)
                if future.cancel():  # Only a coroutine can be.
                    _replace_loop_if_stuck()
            else:
                continue
            del running[future]
            has_failure |= isinstance(outcomes[number], Failure)
    for future in running:
        future.cancel()
    return outcomes


def _in_a_thread(call: Call) -> Future[Any]:
    """A daemon, since Python would wait at its exit for a pool's thread that hangs."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    threading.Thread(target=lambda: future.set_result(_attempt(call)), daemon=True).start()
    return future


def _on_the_loop(awaitable: Awaitable[Any]) -> Future[Any]:
    async def attempt() -> Any:
        try:
            return await awaitable
        except _ERRORS as error:
            return Failure.of(error)

    return asyncio.run_coroutine_threadsafe(attempt(), _event_loop(os.getpid()))


@cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """One for the life of a process, since a user's clients are bound to the loop that they met."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _replace_loop_if_stuck() -> None:
    has_answered = threading.Event()
    _event_loop(os.getpid()).call_soon_threadsafe(has_answered.set)
    if not has_answered.wait(_SECONDS_OF_A_STUCK_LOOP):
        _event_loop.cache_clear()
