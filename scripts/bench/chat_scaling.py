"""Shows how the cost of encoding conversations grows with their turns and with their number.

  python -m scripts.bench.chat_scaling [--tokenizer HuggingFaceTB/SmolLM2-135M-Instruct]

Each case runs in a new process with an empty cache, from the file to the plan of an epoch. Time is
CPU time. Memory is the peak of what Python and numpy allocate, in a second run, since tracing is
slow. Exits with status 1 if ten times the input costs more than twelve times as much.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bytelatent.data.config import DataConfig, TokenizerConfig
from bytelatent.data.corpus import Corpus
from bytelatent.objectives.config import SftConfig
from bytelatent.posttrain.recipe import Recipe

# Name -> the chats and the turns of each, in the small case and in the large one.
CASES = {
    "turns": ((10, 100), (10, 1_000)),
    "chats": ((10_000, 2), (100_000, 2)),
}
_MOST_GROWTH = 12


def write_chats(path: Path, chats: int, turns: int) -> None:
    with path.open("w") as file:
        for chat in range(chats):
            messages = [
                {"role": ("user", "assistant")[turn % 2], "content": f"{chat} some words " * 8}
                for turn in range(turns)
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def cost(tokenizer: str | None, chats: int, turns: int, traces: bool) -> float:
    """Seconds, or with `traces` megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BYTELATENT_CACHE"] = f"{folder}/cache"

        def prepared(name: str, chats: int, turns: int) -> tuple[Recipe, Corpus]:
            write_chats(Path(folder, name), chats, turns)
            data = DataConfig(
                root_dir=folder,
                sources={name: 1},
                seq_len=1_000_000,
                add_bos=False,
                tokenizer=TokenizerConfig(name="hf" if tokenizer else "bytes", path=tokenizer),
                chat_template=None if tokenizer else "plain",
            )
            corpus = Corpus.find(data, chats=True)
            return Recipe(SftConfig(), data, corpus.tokenizer, seed=0), corpus

        recipe, corpus = prepared("warm_up.jsonl", 2, 2)
        recipe.plan(corpus.sources)
        recipe, corpus = prepared("chats.jsonl", chats, turns)
        if traces:
            tracemalloc.start()
        start = time.process_time()
        plan = recipe.plan(corpus.sources)
        assert plan.examples == chats and plan.examples_of(0)
        return tracemalloc.get_traced_memory()[1] / 1e6 if traces else time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tokenizer", help="with a chat template; by default bytes, with plain")
    parser.add_argument("--only", choices=list(CASES))
    arguments = parser.parse_args()
    context, growths = multiprocessing.get_context("spawn"), []
    print("| Chats | Turns of each | Seconds | MB |\n| --- | --- | --- | --- |")
    for name in [arguments.only] if arguments.only else CASES:
        costs = []
        for chats, turns in CASES[name]:
            with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
                seconds, megabytes = (
                    pool.submit(cost, arguments.tokenizer, chats, turns, traces).result()
                    for traces in (False, True)
                )
            costs.append((seconds, megabytes))
            print(f"| {chats:,} | {turns:,} | {seconds:.2f} | {megabytes:.1f} |", flush=True)
        ratios = [large / small for small, large in zip(*costs, strict=True)]
        print(f"| Ten times the {name} | | {ratios[0]:.1f}x | {ratios[1]:.1f}x |", flush=True)
        growths += ratios
    sys.exit(max(growths) > _MOST_GROWTH)


if __name__ == "__main__":
    main()
