"""Times contenders in turns, since a machine's speed drifts."""

import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

Output = TypeVar("Output")
OURS = "bytelatent"


@dataclass
class Result:
    losses: list[float]
    speed: float
    peak_bytes: int
    matmul_limit: float | None = None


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


def in_own_process(function: Callable[..., Output], *arguments: object) -> Output:
    """Which has its own peak of memory and its own allocator. What it prints goes to stderr."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.dup2, (2, 1)) as pool:
        return pool.submit(function, *arguments).result()


def race(
    contend: Callable[[str, int], Result],
    names: Collection[str],
    rounds: int,
    steps: int,
    tolerance: float,
    unit: str = "tokens/s",
    compiled: Collection[str] = (),
) -> None:
    """`contend` trains one of `names` for so many timed steps. No figure is printed unless all
    find the same losses."""
    for name in compiled:  # fills the compile caches, so that no peak is the compiler's
        in_own_process(contend, name, 0)
    results: dict[str, list[Result]] = {name: [] for name in names}
    for _ in range(rounds):
        for name, runs in results.items():
            runs.append(in_own_process(contend, name, steps))
            print(f"{name}: {runs[-1].speed:,.5g} {unit}", file=sys.stderr)
    everyones = (run.losses for runs in results.values() for run in runs)
    pairs = (pair for each in everyones for pair in zip(each, results[OURS][0].losses, strict=True))
    gaps = [abs(a - b) for a, b in pairs]
    if not all(gap <= tolerance for gap in gaps):
        sys.exit(f"The contenders' losses differ by {max(gaps):.2g}: they do not do the same work.")
    print(f"\nThe losses agree within {max(gaps):.1g}.")
    _print_results(results, unit)


def _print_results(results: Mapping[str, list[Result]], unit: str) -> None:
    print(f"| contender | {unit}, median | range | peak GB | our speed | our memory |")
    print("| --- | --- | --- | --- | --- | --- |")
    medians = {
        name: (
            statistics.median(run.speed for run in runs),
            statistics.median(run.peak_bytes for run in runs) / 1e9,
        )
        for name, runs in results.items()
    }
    for name, (speed, memory) in medians.items():
        speeds = [run.speed for run in results[name]]
        print(
            f"| {name} | {speed:,.5g} | {min(speeds):,.5g}-{max(speeds):,.5g} | {memory:.2f} "
            f"| {medians[OURS][0] / speed:.2f}x | {medians[OURS][1] / memory:.2f}x |"
        )
    if limit := max(run.matmul_limit or 0 for run in results[OURS]):
        print(f"| the matmul limit | {limit:,.0f} | | | {medians[OURS][0] / limit:.2f}x | |")
    sys.stdout.flush()
