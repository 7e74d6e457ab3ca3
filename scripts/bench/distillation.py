"""A distillation step against TRL's: python -m scripts.bench.distillation DATA_DIR WORK

SmolLM2-135M learns from SmolLM2-135M-Instruct by forward KL, in fp32. Each contender has a process
of its own, and every step takes all of the same records. The first step is not timed. No figure is
printed unless all find the same loss at every step, so samples are greedy on both sides. We
recompute our blocks, which gives up some speed for memory.
"""

import argparse
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import bytelatent as bl
from bytelatent.data.tokenizers import load_tokenizer
from bytelatent.system.files import Row, read_rows, write_rows
from bytelatent.system.host import peak_resident_bytes
from scripts.bench.contest import OURS, Result, race

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROBLEMS, LONG_ROW, NEW_TOKENS, LEARNING_RATE = 8, 2048, 48, 1e-5


@dataclass(frozen=True)
class Work:
    our_settings: str
    peers: dict[str, tuple[int, dict[str, Any]]]
    """Name -> the records in a pass, and further arguments."""


BY_LENGTH = {"train_sampling_strategy": "group_by_length"}
WORKS = {
    # GSM8K's solutions.
    "replies": Work(
        "data.batch_size=1 data.pad_to_multiple=1",
        {
            "TRL, 1 example": (1, {}),
            "TRL, 2 by length": (2, BY_LENGTH),
            "TRL, 4 by length": (4, BY_LENGTH),
        },
    ),
    # One row of Wikipedia, all of it supervised.
    "long": Work(
        f"data.batch_size=1 data.seq_len={LONG_ROW}",
        {"TRL": (1, {}), "TRL, recomputed": (1, {"gradient_checkpointing": True})},
    ),
    # The student's own answers to GSM8K's questions.
    "samples": Work(
        "data.batch_size=2 data.pad_to_multiple=1 objective.on_policy=1 "
        f"objective.rollout.max_new_tokens={NEW_TOKENS} objective.rollout.temperature=1e-6",
        {f"TRL, {size} in a pass": (size, {}) for size in (2, 4, 8)},
    ),
}


def records(work: str, data: Path) -> list[Row]:
    if work == "long":
        tokenizer = load_tokenizer("hf", STUDENT)
        text = (data / "wikitext2/valid.txt").read_text(encoding="utf-8")[: 10 * LONG_ROW]
        opening = tokenizer.decode(tokenizer.encode(f" {text.strip()}")[: LONG_ROW - 1])
        return [{"prompt": "Article", "completion": opening}]
    return [
        {"prompt": f"Question: {row['question']}\nAnswer:", "completion": f" {row['answer']}"}
        for row in read_rows(data / "gsm8k/train.jsonl")[:PROBLEMS]
    ]


def run_ours(work: str, rows: list[Row], steps: int, folder: Path) -> tuple[list[float], float]:
    """Every step's loss, and the seconds of the timed ones."""
    write_rows(folder / "train.jsonl", rows)
    settings = (
        f"+experiment=distill init_from={STUDENT} objective.teacher={TEACHER} eval=none "
        f"data.sources={{{folder}/train.jsonl:1}} data.global_batch_size={len(rows)} "
        f"optim.scheduler=constant optim.warmup=0 optim.lr={LEARNING_RATE} optim.weight_decay=0 "
        f"optim.beta2=0.999 optim.clip=1 steps={steps + 2} dump_dir={folder}/run "
        f"distributed.full_activation_checkpointing=true {WORKS[work].our_settings}"
    )
    with bl.Trainer(bl.load_config(settings.split())) as trainer:
        losses = [trainer.step()["loss"]]
        start = time.perf_counter()
        losses += [trainer.step()["loss"] for _ in range(steps)]
        return losses, time.perf_counter() - start


def run_peer(
    work: str, name: str, rows: list[Row], steps: int, folder: Path
) -> tuple[list[float], float]:
    import transformers

    size, options = WORKS[work].peers[name]
    arguments = {
        "output_dir": str(folder),
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": len(rows) // size,
        "max_steps": steps + 1,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "beta": 0.0,
        "model_init_kwargs": {"dtype": torch.float32},
        "teacher_model_init_kwargs": {"dtype": "float32"},
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        **options,
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(STUDENT, pad_token="<|endoftext|>")
    build = trainer_on_samples if work == "samples" else trainer_on_replies
    trainer = build(rows, tokenizer, arguments)
    ends_of_steps: list[float] = []

    class Stopwatch(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **others: Any) -> None:
            ends_of_steps.append(time.perf_counter())

    trainer.add_callback(Stopwatch())
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    return losses, ends_of_steps[-1] - ends_of_steps[0]


def trainer_on_replies(rows: list[Row], tokenizer: Any, arguments: dict[str, Any]) -> Any:
    """Only TRL's GKD trains on given replies."""
    import datasets
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    examples = []
    for row in rows:
        ids = [*tokenizer.encode(row["prompt"] + row["completion"]), tokenizer.eos_token_id]
        examples.append({"prompt": row["prompt"], "input_ids": ids})
    return GKDTrainer(
        STUDENT,
        TEACHER,
        GKDConfig(lmbda=0.0, max_length=LONG_ROW + 1, **arguments),
        train_dataset=datasets.Dataset.from_list(examples),
        processing_class=tokenizer,
    )


def trainer_on_samples(rows: list[Row], tokenizer: Any, arguments: dict[str, Any]) -> Any:
    import datasets
    import trl

    sampling = {"max_completion_length": NEW_TOKENS, "generation_kwargs": {"do_sample": False}}
    return trl.DistillationTrainer(
        STUDENT,
        teacher_model=TEACHER,
        args=trl.DistillationConfig(**sampling, **arguments),
        train_dataset=datasets.Dataset.from_list([{"prompt": row["prompt"]} for row in rows]),
        processing_class=tokenizer,
    )


def contend(data: Path, work: str, name: str, steps: int) -> Result:
    rows = records(work, data)
    with tempfile.TemporaryDirectory() as scratch:
        run = partial(run_ours, work) if name == OURS else partial(run_peer, work, name)
        losses, seconds = run(rows, steps, Path(scratch))
    return Result(losses, 60 * steps / seconds, peak_resident_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds gsm8k/ and wikitext2/")
    parser.add_argument("work", choices=list(WORKS))
    parser.add_argument("--steps", type=int, default=2, help="that are timed")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    race(
        partial(contend, arguments.data, arguments.work),
        [OURS, *WORKS[arguments.work].peers],
        arguments.rounds,
        arguments.steps,
        tolerance=1e-4,
        unit="steps/minute",
    )


if __name__ == "__main__":
    main()
