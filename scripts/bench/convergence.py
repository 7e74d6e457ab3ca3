"""Time to a fixed validation loss on web text: python -m scripts.bench.convergence DATA_DIR

The target is the best that compiled transformers reaches with AdamW in STEPS steps, over a sweep of
rates. Muon's rate is swept on the shortest budget, which then grows until it reaches the target.
Every run decays its rate to its own end. The first step, which compiles, is not timed.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import bytelatent as bl
from bytelatent.data.tokenizers import load_tokenizer
from bytelatent.models.head import VocabularyHead
from scripts.bench.contest import OURS, in_own_process
from scripts.bench.peer import llama_with_our_start, our_batches
from scripts.bench.steps import TUNED, plain_step, tune_allocator_for
from scripts.bench.web_text import write_texts

STEPS, LENGTH, PEER = 300, 256, "transformers, compiled" + TUNED
BUDGETS, ROUNDS = (150, 180, 210, 240, 300), 3
SETTINGS = (
    "model={dim:192,n_layers:4,n_heads:3,n_kv_heads:3,ffn_dim:512,weight_tying:false} eval=none "
    f"data.seq_len={LENGTH} data.batch_size=8 distributed=compiled_fp32 logging.freq=100 "
    "optim={scheduler:wsd,warmup:20,decay_fraction:0.5,lr_min_ratio:0}"
)


class Outcome(NamedTuple):
    loss: float
    seconds: float
    rate: float
    steps: int


def train(name: str, rate: float, steps: int, folder: Path, held_out: list[str]) -> Outcome:
    own = f"optim.lr={rate} steps={steps + 1} dump_dir={tempfile.mkdtemp(dir=folder)}"
    own += f" data.root_dir={folder} data.sources={{web.jsonl:1}}"
    own += f" data.tokenizer.path={folder}/bpe.tiktoken"
    config = bl.load_config(
        [*SETTINGS.split(), *own.split(), *["optim.name=muon"] * (name == OURS)]
    )
    tokenizer = load_tokenizer("tiktoken", str(folder / "bpe.tiktoken"))
    ids = [token for text in held_out for token in tokenizer.encode_document(text, True, True)]
    rows = torch.tensor(ids).unfold(0, LENGTH + 1, LENGTH)

    def outcome(step: Callable[[], Any], logits_of: Callable[[Any], Any]) -> Outcome:
        step()  # at a rate of 0
        start = time.perf_counter()
        for _ in range(steps):
            step()
        seconds = time.perf_counter() - start
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            loss = F.cross_entropy(logits_of(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        return Outcome(loss.item(), seconds, rate, steps)

    if name == OURS:
        trainer, positions = bl.Trainer(config), torch.arange(LENGTH).expand(len(rows), -1)
        return outcome(trainer.step, lambda x: trainer.model(x, positions, VocabularyHead.logits))
    tune_allocator_for(name)
    model = llama_with_our_start(config, torch.device("cpu"))
    step = plain_step(torch.compile(model), config, our_batches(config, steps + 1))
    return outcome(step, lambda x: model(x).logits)


def best_of_sweep(run: Callable[[float], Outcome], first: float) -> Outcome:
    """Doubles and halves the rate until the best has a worse one on either side."""
    tried = {first: run(first)}
    while untried := [r for r in _beside(min(tried.values()).rate) if r not in tried]:
        tried[untried[0]] = run(untried[0])
    return min(tried.values())


def _beside(rate: float) -> tuple[float, float]:
    return rate * 2, rate / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds megatron/")
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as name:
        held_out = write_texts(data, folder := Path(name))

        def run(name: str, rate: float, steps: int) -> Outcome:
            found = in_own_process(train, name, rate, steps, folder, held_out)
            print(f"| {name} | {rate:g} | {steps} | {found.loss:.4f} | {found.seconds:.1f} |")
            return found

        print(
            "| contender | rate | steps | validation loss | seconds |", "| --- " * 5 + "|", sep="\n"
        )
        target = best_of_sweep(lambda rate: run(PEER, rate, STEPS), 4e-3)
        ours = best_of_sweep(lambda rate: run(OURS, rate, BUDGETS[0]), 8e-3)
        for steps in BUDGETS[1:]:
            ours = ours if ours.loss <= target.loss else run(OURS, ours.rate, steps)
        if ours.loss > target.loss:
            sys.exit(f"bytelatent does not reach a loss of {target.loss:.4f}.")
        turns = [(target, ours)]
        turns += [(run(PEER, *target[2:]), run(OURS, *ours[2:])) for _ in range(ROUNDS - 1)]
    ratios = sorted(theirs.seconds / own.seconds for theirs, own in turns)
    print(
        f"\nbytelatent reaches a loss of {target.loss:.4f} {statistics.median(ratios):.2f}x sooner "
        f"({ratios[0]:.2f}-{ratios[-1]:.2f})."
    )


if __name__ == "__main__":
    main()
