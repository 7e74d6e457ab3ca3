"""The planner's estimate of each experiment's peak, beside the peak on an emulated H100:

  python -m scripts.bench.gpu_memory [EXPERIMENT ...]

It needs a CUDA build of torch and a compiler, but no GPU. Each row is what `apps.plan emulate=true`
gives for the experiment at its own size.
"""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

from bytelatent.commands.planning import size_up
from bytelatent.config.commands import load_plan_command
from bytelatent.system.host import conf_dir

EXPERIMENTS = sorted(path.stem for path in (conf_dir() / "experiment").glob("[!_]*.yaml"))
# These leave their vocabulary to a tokenizer's file, and their ranks to the launcher.
OVERRIDES = {
    name: ["model.vocab_size=128256", "world_size=8"]
    for name in ("large_lm", "mamba", "fast_rnn", "hybrid", "mtp")
}


class Row(NamedTuple):
    experiment: str
    ranks: int
    estimate_gib: float
    emulated_gib: float
    fits: bool

    @property
    def error(self) -> float:
        return self.estimate_gib / self.emulated_gib - 1


def compare(experiment: str, overrides: Sequence[str] = ()) -> Row:
    arguments = [f"+experiment={experiment}", *OVERRIDES.get(experiment, []), *overrides]
    figures = size_up(*load_plan_command([*arguments, "emulate=true"]))
    emulated = figures["emulated"]
    peak_gib = emulated["peak_bytes"] / 2**30
    return Row(experiment, figures["world_size"], figures["memory_gib"], peak_gib, emulated["fits"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="*", help="by default, all of them")
    experiments = parser.parse_args().experiments or EXPERIMENTS
    if unknown := set(experiments) - set(EXPERIMENTS):
        parser.error(f"there is no {min(unknown)}. The experiments are: {', '.join(EXPERIMENTS)}.")

    print("| Experiment | Ranks | Estimate, GiB | Emulated peak, GiB | Error |")
    print("| --- " * 5 + "|", flush=True)
    for experiment in experiments:
        row = compare(experiment)
        peak = f"{row.emulated_gib:.3f}" + ("" if row.fits else ", which does not fit")
        cells = [f"`{experiment}`", row.ranks, f"{row.estimate_gib:.3f}", peak, f"{row.error:+.1%}"]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
