"""SFT and DPO against TRL, on SmolLM2-135M and GSM8K: python -m scripts.bench.tuning DATA_DIR

Each contender trains for one epoch on the same examples, in a process of its own, and is timed from
its first pass through a model, a reference's included, to its last update. Both must first find the
same loss on one batch.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

import bytelatent as bl
from bytelatent.system.files import read_rows, write_rows
from bytelatent.system.host import peak_resident_bytes
from scripts.bench.contest import OURS, in_own_process

MODEL, EXAMPLES, PER_UPDATE = "HuggingFaceTB/SmolLM2-135M", 32, 16
OUR_SETTINGS = {
    "sft": "data.packing=true data.seq_len=512 data.batch_size=1 data.global_batch_size=7 "
    "distributed.selective_activation_checkpointing=true",
    "dpo": f"data.packing=false data.batch_size=2 data.global_batch_size={PER_UPDATE}",
}
BY_LENGTH = {"train_sampling_strategy": "group_by_length"}
# Name -> examples in a pass, and further arguments.
PEERS: dict[str, dict[str, tuple[int, dict[str, Any]]]] = {
    "sft": {
        "TRL, 1 example": (1, {}),
        "TRL, 1 example, recomputed": (1, {"gradient_checkpointing": True}),
        "TRL, 2 by length": (2, BY_LENGTH),
        "TRL, 4 by length": (4, BY_LENGTH),
        "TRL, 4 without padding": (4, {"padding_free": True, "max_length": None}),
    },
    "dpo": {
        "TRL, 1 pair": (1, {}),
        "TRL, 1 pair, reference first": (1, {"precompute_ref_log_probs": True}),
        "TRL, 2 pairs, reference first": (2, {"precompute_ref_log_probs": True}),
    },
}


def records(method: str, data: Path) -> list[dict[str, str]]:
    """For DPO, the next problem's solution is the rejected one."""
    rows = read_rows(data / "gsm8k/train.jsonl")[: EXAMPLES + 1]
    answers = [f" {row['answer']}" for row in rows]
    return [
        {"prompt": f"Question: {row['question']}\nAnswer:"}
        | (
            {"completion": answers[n]}
            if method == "sft"
            else {"chosen": answers[n], "rejected": answers[n + 1]}
        )
        for n, row in enumerate(rows[:-1])
    ]


class Clock:
    """Starts at the first forward pass of any module."""

    def __init__(self) -> None:
        self._start = 0.0
        self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._begin)

    def _begin(self, *call: object) -> None:
        self._start = time.perf_counter()
        self._hook.remove()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start


def run_ours(method: str, rows: list[dict[str, str]], folder: Path) -> tuple[float, float]:
    """Examples a second, and a figure of the first batch."""
    write_rows(folder / "train.jsonl", rows)
    common = f"+experiment={method} init_from={MODEL} data.sources={{{folder}/train.jsonl:1}}"
    settings = f"{common} eval=none optim.warmup=0 dump_dir={folder}/run".split()
    if len(rows) < EXAMPLES:
        check = f"data.packing=false data.global_batch_size={len(rows)} steps=2".split()
        with bl.Trainer(bl.load_config(settings + check)) as trainer:
            return 0, trainer.step()["loss" if method == "sft" else "chosen_nll"]

    class Stopwatch(bl.Callback):
        examples = seconds = 0.0

        def before_step(self, loop: Any) -> None:
            loop.callbacks = [self]  # as TRL, it saves nothing

        def after_step(self, loop: Any) -> None:
            self.examples, self.seconds = loop.metrics()["examples"], clock.seconds

    clock, watch = Clock(), Stopwatch()
    bl.Trainer(bl.load_config(settings + OUR_SETTINGS[method].split()), callbacks=[watch]).fit()
    if watch.examples != len(rows):
        sys.exit(f"Our updates took {watch.examples} examples, and TRL's take {len(rows)}.")
    return len(rows) / watch.seconds, 0


def run_peer(
    method: str, name: str, rows: list[dict[str, str]], folder: Path
) -> tuple[float, float]:
    import datasets
    import transformers
    import trl

    size, options = PEERS[method][name]
    arguments = getattr(trl, f"{method.upper()}Config")(
        str(folder),
        per_device_train_batch_size=size,
        gradient_accumulation_steps=PER_UPDATE // size,
        num_train_epochs=1,
        optim="adamw_torch_fused",
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **{"gradient_checkpointing": False, **options},
    )
    tokenizer, clock = transformers.AutoTokenizer.from_pretrained(MODEL), Clock()
    trainer = getattr(trl, f"{method.upper()}Trainer")(
        MODEL,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    if len(rows) < EXAMPLES:
        trainer.loss_types = ["sft"]  # DPO's own loss starts at ln 2, whatever is computed
        batch = trainer.data_collator(list(trainer.train_dataset))
        return 0, trainer.compute_loss(trainer.model, batch).item()
    trainer.train()
    return len(rows) / clock.seconds, 0


def contend(data: Path, method: str, name: str, count: int) -> tuple[float, float, int]:
    """What `run_ours` returns, and the peak of memory."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["BYTELATENT_CACHE"] = scratch  # so that no reference's scores are at hand
        rows, folder = records(method, data)[:count], Path(scratch)
        if name == OURS:
            return *run_ours(method, rows, folder), peak_resident_bytes()
        return *run_peer(method, name, rows, folder), peak_resident_bytes()


def compare(data: Path, method: str, rounds: int) -> None:
    names, run_one = [OURS, *PEERS[method]], partial(in_own_process, contend, data, method)
    ours, theirs = (run_one(name, 2)[1] for name in names[:2])
    if not abs(ours - theirs) < 1e-4:
        sys.exit(f"The losses are {ours} and {theirs}: the two do not do the same work.")
    runs = [[run_one(name, EXAMPLES) for name in names] for _ in range(rounds)]
    rates = [statistics.median(run[n][0] for run in runs) for n in range(len(names))]
    peaks = [max(run[n][2] for run in runs) / 1e9 for n in range(len(names))]
    print(
        f"\n| {method} | examples/s | range | peak GB | our speed | our memory |",
        "| --- " * 6 + "|",
        sep="\n",
    )
    for n, name in enumerate(names):
        spread = f"{min(run[n][0] for run in runs):.2f}-{max(run[n][0] for run in runs):.2f}"
        ratios = f"{rates[0] / rates[n]:.2f}x | {peaks[0] / peaks[n]:.2f}x"
        print(f"| {name} | {rates[n]:.2f} | {spread} | {peaks[n]:.2f} | {ratios} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds gsm8k/")
    parser.add_argument("--methods", nargs="+", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for method in arguments.methods:
        compare(arguments.data, method, arguments.rounds)


if __name__ == "__main__":
    main()
