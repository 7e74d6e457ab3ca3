"""Time to a validation loss: python -m scripts.bench.convergence DATA_DIR --nanochat CHECKOUT

A peer trains for STEPS steps, and the loss that it ends at is the target. Its factors in PEERS are
swept on the first size and corpus, where ours were tuned, and its rate again on each of the others.
+experiment=fast_lm runs as it is, in ever longer runs, until one reaches the target.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from pathlib import Path

from bytelatent.system.compilers import allow_many_graphs
from bytelatent.system.host import keep_freed_memory
from scripts.bench.learners import (
    Factors,
    Outcome,
    Task,
    train_nanochat,
    train_ours,
    train_transformers,
    write_corpus,
)

Peer = Callable[[Task, int, int, Factors], Outcome]

STEPS, SEEDS = 160, (1, 2, 3)
SIZES = {"3x128": (3, 128), "4x256": (4, 256)}
CORPORA = ("web", "wiki")
BUDGETS = (20, 25, 30, 36, 43, 50, 60, 70, 80, 90, 100, 110, 120, 130, 145, 160, 180, 200, 240)
# A peer -> how it trains, the factors from which its sweep starts, and the first of our budgets.
PEERS: dict[str, tuple[Peer, Factors, int]] = {
    "nanochat": (
        train_nanochat,
        {"rate": 8, "unembedding_lr": 1, "embedding_lr": 1, "matrix_lr": 1, "warmup": 0.25}
        | {"scalar_lr": 1, "decay": 1, "beta1": 0.5},
        120,
    ),
    "transformers": (train_transformers, {"rate": 1, "warmup": 1, "beta1": 1}, 43),
}


def swept(loss_of: Callable[[Factors], float], start: Factors, names: Sequence[str]) -> Factors:
    """Doubles or halves one factor after another, for as long as the loss falls."""
    best = dict(start)
    for name, change in product(names, (2, 0.5)):
        while loss_of(tried := best | {name: best[name] * change}) < loss_of(best):
            best = tried
    return best


def soonest(task: Task, seed: int, target: float, guess: int) -> tuple[int, Outcome]:
    """Our shortest budget that reaches the target, or the longest. Each run has its own decay."""
    outcome_of = cache(lambda place: train_ours(task, BUDGETS[place], seed))
    place = BUDGETS.index(guess)
    while outcome_of(place).loss > target and place + 1 < len(BUDGETS):
        place += 1
    while place > 0 and outcome_of(place - 1).loss <= target:
        place -= 1
    return BUDGETS[place], outcome_of(place)


def race(name: str, tasks: dict[str, Task], given: Factors) -> None:
    train, factors, guess = PEERS[name]
    factors, names = {**factors, **given}, ["rate"] if given else list(factors)
    for label, task in tasks.items():

        @cache
        def run(seed: int, task: Task = task, **factors: float) -> Outcome:
            outcome = train(task, STEPS, seed, factors)
            print(f"{name}, seed {seed}, {factors}: {outcome}", file=sys.stderr)
            return outcome

        best = swept(lambda tried: run(SEEDS[0], **tried).loss, factors, names)
        if len(names) > 1:
            factors, names = dict(best), ["rate"]
        ratios = []
        for seed in SEEDS:
            theirs = run(seed, **best)
            guess, ours = soonest(task, seed, theirs.loss, guess)
            ratios.append(theirs.seconds / ours.seconds if ours.loss <= theirs.loss else 0)
            print(
                f"| {name} | {label} | {seed} | {theirs.loss:.3f} | {theirs.seconds:.1f} | {guess} "
                f"| {ours.loss:.3f} | {ours.seconds:.1f} | {ratios[-1]:.2f}x |",
                flush=True,
            )
        print(f"{label}: {statistics.median(ratios):.2f}x sooner, with {best}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds megatron/ and wikitext2/")
    parser.add_argument("--nanochat", type=Path, help="a checkout of its commit 92d63d4")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--corpora", nargs="+", choices=CORPORA, default=CORPORA)
    parser.add_argument(
        "--factors", type=json.loads, default={}, help="as JSON: those of an earlier full sweep"
    )
    arguments = parser.parse_args()
    peers = arguments.peers
    if arguments.nanochat:
        sys.path.append(str(arguments.nanochat))
    elif "nanochat" in peers:
        print("nanochat is left out. To add it, give --nanochat CHECKOUT.", file=sys.stderr)
        peers.remove("nanochat")
    keep_freed_memory()  # The peers get our settings for the allocator too.
    allow_many_graphs()

    columns = ["peer", "task", "seed", "its loss", "seconds", "our steps", "loss", "seconds"]
    print(f"| {' | '.join(columns)} | sooner |", "| --- " * 9 + "|", sep="\n")
    with tempfile.TemporaryDirectory() as folder:
        for corpus in arguments.corpora:
            write_corpus(corpus, arguments.data, Path(folder, corpus))
        tasks = {
            f"{size}, {corpus}": Task(Path(folder, corpus), *SIZES[size])
            for size, corpus in product(arguments.sizes, arguments.corpora)
        }
        for name in peers:
            race(name, tasks, arguments.factors)


if __name__ == "__main__":
    main()
