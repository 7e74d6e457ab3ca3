"""Times contenders in turns, since this machine's speed drifts."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

Output = TypeVar("Output")
OURS = "bytelatent"


def take_turns(
    contenders: Mapping[str, Callable[[], Output]], rounds: int
) -> tuple[dict[str, list[float]], dict[str, Output]]:
    """Each one's seconds in every round, and its last output."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    outputs = {}
    for _ in range(rounds):
        for name, contend in contenders.items():
            start = time.perf_counter()
            outputs[name] = contend()
            seconds[name].append(time.perf_counter() - start)
            print(f"{name}: {seconds[name][-1]:.2f} s", file=sys.stderr)
    return seconds, outputs


def print_rates(title: str, seconds: Mapping[str, list[float]], work: float, unit: str) -> None:
    print(f"\n| {title} | {unit}, median | range | our speed |\n| --- | --- | --- | --- |")
    for name, times in seconds.items():
        median, ours = statistics.median(times), statistics.median(seconds[OURS])
        spread = f"{work / max(times):,.1f}-{work / min(times):,.1f}"
        print(f"| {name} | {work / median:,.1f} | {spread} | {median / ours:.2f}x |", flush=True)
