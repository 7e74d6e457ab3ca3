"""Measures large_lm on this machine's GPUs beside torchtitan, compares losses with the CPU's, and
runs the GPU tests. It needs no network, and leaves the Python that runs it as it is.

The exit status is 1 if a step fails or losses differ, and 2 if the machine cannot run any.
"""

# This module and those that it imports need only the standard library, so that it can say what
# a machine lacks.

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bytelatent.system.files import write_file, write_json
from bytelatent.system.host import IMPORT_ROOT
from scripts.gpu.report import Report
from scripts.gpu.turns import FINISHED, Step, take_turns

# The steps in their order, each with the seconds that the earlier ones must leave it.
RESERVED_SECONDS = {
    "bf16": 120,
    "torchtitan": 90,
    "cpu_losses": 20,
    "gpu_losses": 50,
    "float8": 75,
    "tests": 60,
}
MINUTES, EMULATED_MINUTES = 7.75, 120.0
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/gpu_check", description=__doc__)
    add = parser.add_argument
    add("overrides", nargs="*", help="of large_lm, such as data.batch_size=2 for a smaller GPU")
    add("--wheels", type=Path, help="a folder of wheels that this Python lacks, for this run only")
    add("--out", type=Path, help="the folder for the results: $OUT, or else runs/gpu_check/TIME")
    add("--only", action="append", choices=RESERVED_SECONDS, help="a step to run; may be repeated")
    add("--gpus", type=positive, help="that large_lm trains on: all, or 1 if emulated")
    add("--rounds", type=positive, default=3, help="of timing, for each contender (3)")
    add("--steps", type=positive, default=8, help="timed steps in each round (8)")
    add("--minutes", type=float, help=f"for all steps: {MINUTES}, or {EMULATED_MINUTES:g} emulated")
    add("--emulate", action="store_true", help="rehearse on an emulated GPU, measuring nothing")
    options = parser.parse_intermixed_args()
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"there are no wheels in {options.wheels}")
    if options.minutes is None:
        options.minutes = EMULATED_MINUTES if options.emulate else MINUTES
    if options.minutes <= 0:
        parser.error("--minutes must be positive")
    new_folder = Path("runs/gpu_check", time.strftime("%Y%m%d-%H%M%S"))
    options.out = Path(options.out or os.environ.get("OUT") or new_folder).resolve()
    return options


def python_on_gpu(options: argparse.Namespace) -> list[str]:
    return [sys.executable, "-m", "bytelatent.emulation"] if options.emulate else [sys.executable]


def preparation(options: argparse.Namespace, site: Path) -> list[Step]:
    steps = [Step("machine", [*python_on_gpu(options), "-m", "scripts.gpu.machine"], 60)]
    if options.wheels:
        install = [sys.executable, "-m", "pip", "install", "--quiet", f"--target={site}"]
        install += ["--no-index", "--no-deps", "--no-compile", "--disable-pip-version-check"]
        wheels = sorted(str(wheel.resolve()) for wheel in options.wheels.glob("*.whl"))
        steps.insert(0, Step("wheels", [*install, *wheels], 60))
    return steps


def checks(options: argparse.Namespace, machine: Mapping[str, Any], gpus: int) -> list[Step]:
    training = [*python_on_gpu(options), "-m", "scripts.gpu.training"]
    timing = [f"--gpus={gpus}", f"--rounds={options.rounds}", f"--steps={options.steps}"]
    timing += options.overrides
    tests = [*python_on_gpu(options), "-m", "pytest", "-m", "gpu", "-v", "--tb=short"]
    tests += ["-p", "scripts.gpu.pytest_plugin", "-p", "no:cacheprovider", "tests/test_gpu.py"]
    # The tests are small and spend their time compiling, so several can share a GPU.
    if machine["versions"]["pytest-xdist"] and machine["cores"] >= 8:
        tests.append(f"--numprocesses={min(6, machine['cores'] // 3)}")
    commands = {
        "bf16": [*training, "bf16", *timing],
        "torchtitan": [*training, "torchtitan", *timing],
        "cpu_losses": [sys.executable, "-m", "scripts.gpu.training", "cpu_losses"],
        "gpu_losses": [*training, "gpu_losses"],
        "float8": [*training, "float8", *timing],
        "tests": tests,
    }
    variables = {"cpu_losses": {"CUDA_VISIBLE_DEVICES": ""}}
    obstacles = machine["obstacles"]
    return [
        Step(name, commands[name], seconds, variables.get(name, {}), obstacles.get(name))
        for name, seconds in RESERVED_SECONDS.items()
        if name in (options.only or RESERVED_SECONDS)
    ]


def run(steps: Sequence[Step], deadline: float, report: Report, out: Path, scratch: Path) -> None:
    """The files in `out` are complete after every step."""
    for step, outcome in take_turns(steps, deadline, out / "gpu_check.log", scratch):
        report.outcomes[step.name] = outcome
        write_json(out / "gpu_check.json", asdict(report))
        write_file(out / "gpu_check.md", report.page())
        print(f"{outcome.status} after {outcome.seconds:.0f} s", flush=True)


def check(options: argparse.Namespace, scratch: Path) -> int:
    deadline = time.monotonic() + 60 * options.minutes
    site = scratch / "site"
    first_steps = preparation(options, site)
    paths = [str(IMPORT_ROOT), str(site), os.environ.get("PYTHONPATH")]
    os.environ.update(OFFLINE, PYTHONPATH=os.pathsep.join(filter(None, paths)))
    os.chdir(IMPORT_ROOT)

    report = Report(options.emulate, options.overrides)
    for step in first_steps:
        run([step], deadline, report, options.out, scratch)
        if (outcome := report.outcomes[step.name]).status != FINISHED:
            print(f"error: {outcome.cause or 'there was no time to start'}", file=sys.stderr)
            return 2
    machine = report.outcomes["machine"].findings
    report.gpus = options.gpus or (1 if options.emulate else machine["gpus"])
    if report.gpus > machine["gpus"]:
        print(f"error: This machine has {machine['gpus']} GPU(s). Lower --gpus.", file=sys.stderr)
        return 2

    run(checks(options, machine, report.gpus), deadline, report, options.out, scratch)
    print(f"\n{report.page()}\nThese results and the log are in {options.out}.")
    return int(report.has_failed)


def main() -> None:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    # An exception ends the processes of the current step on its way out, which a signal would not.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="gpu_check", ignore_cleanup_errors=True) as scratch:
        sys.exit(check(options, Path(scratch)))


if __name__ == "__main__":
    main()
