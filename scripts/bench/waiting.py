"""How long the loop waits, and how long a user does: python -m scripts.bench.waiting"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import bytelatent as bl
from scripts.bench.contest import in_own_process

STEPS, ROUNDS = 400, 5


def blocked_shares() -> dict[str, float]:
    """Of the quickstart, whose steps are short, if it logs each one and saves every 100."""
    seconds: Counter[str] = Counter()

    def clock(owner: Any, method: str, account: str) -> None:
        inner: Callable[..., Any] = getattr(owner, method)

        def clocked(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = inner(*arguments)
            seconds[account] += time.perf_counter() - start  # type: ignore[assignment]
            return result

        object.__setattr__(owner, method, clocked)  # some are frozen

    with tempfile.TemporaryDirectory() as folder:
        settings = f"eval=none logging.freq=1 checkpoint.dump.every=100 dump_dir={folder}"
        with bl.Trainer(bl.load_config(settings.split())) as trainer:
            trainer.step()
            loop = trainer._loop
            clock(loop.source, "next_update", "data")
            clock(loop.executor, "accumulate_gradients", "work")
            clock(loop.optimizer, "update", "work")
            for callback in loop.callbacks:
                clock(callback, "after_step", type(callback).__name__)
            start = time.perf_counter()
            for _ in range(STEPS):
                loop.update()
            total = time.perf_counter() - start
    parts = {"data": "data", "logging": "MetricsLog", "saves": "Checkpoints"}
    shares = {name: seconds[account] / total for name, account in parts.items()}
    return shares | {"all but the passes and the optimizer": 1 - seconds["work"] / total}


def seconds_until(sign: str, *arguments: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-u", "-m", "apps.train", *arguments, f"dump_dir={folder}"]
        start = time.perf_counter()
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            times = [time.perf_counter() for line in process.stdout or () if sign in line]
    return times[0] - start


def main() -> None:
    print("| the loop is blocked on | share of its time |\n| --- | --- |")
    for name, share in in_own_process(blocked_shares).items():
        print(f"| {name} | {share:.2%} |")
    print("\n| from the command to | seconds, median | range |\n| --- | --- | --- |")
    for name, sign, argument in [
        ("debug's first step", "step 1/", "+experiment=debug"),
        ("--help", "keys, with their defaults", "--help"),
        ("a config error", "Did you mean", "optim.lrr=1"),
    ]:
        times = [seconds_until(sign, argument) for _ in range(ROUNDS)]
        print(f"| {name} | {statistics.median(times):.2f} | {min(times):.2f}-{max(times):.2f} |")


if __name__ == "__main__":
    main()
