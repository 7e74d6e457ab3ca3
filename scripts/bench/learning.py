"""Whether post-training learns: python -m scripts.bench.learning DATA_DIR [sft preferences rl]"""

import argparse
import random
import re
import tempfile
from pathlib import Path

import bytelatent as bl
from bytelatent.system.files import read_rows, write_rows

TINY = "+scale=tiny async_eval_gpus=null checkpoint.dump.every=null checkpoint.eval.every=null"


def train(folder: Path, settings: str) -> dict[str, float]:
    """Returns the last validation's figures."""
    evals = bl.Trainer(bl.load_config([*settings.split(), f"dump_dir={folder}"])).fit().evals
    return dict(zip(evals["metric"], evals["value"], strict=True))


def before_and_after(folder: Path, settings: str, steps: int) -> tuple[dict[str, float], ...]:
    untrained = train(folder / "before", f"{settings} steps=1 optim.lr=0 data.global_batch_size=1")
    return untrained, train(folder / "after", f"{settings} steps={steps}")


def sft(data: Path, folder: Path) -> list[str]:
    settings = f"+experiment=sft data.sources={{{data}/gsm8k/train.jsonl:1}}"
    settings += " data.global_batch_size=1 eval.validation.max_steps=32"
    before, after = before_and_after(folder, settings, 24)
    questions = [row["question"] for row in read_rows(data / "gsm8k/test.jsonl")[:32]]
    prompts = [[{"role": "user", "content": question}] for question in questions]

    def in_format(run: str) -> str:
        answers = bl.load(folder / run).generate(prompts, max_new_tokens=192)
        return f"{sum(bool(re.search(r'#### -?[0-9,.]+$', each)) for each in answers)} of 32"

    counts = f"{in_format('before')} | {in_format('after')}"
    return [
        f"| SFT, held-out loss | {before['loss']:.3f} | {after['loss']:.3f} |",
        f"| SFT, answers that end in `#### <number>` | {counts} |",
    ]


def preferences(data: Path, folder: Path) -> list[str]:
    """A solution is preferred to itself with its words shuffled, line by line."""
    rng = random.Random(0)

    def pairs(split: str) -> list[dict[str, str]]:
        rows = []
        for row in read_rows(data / f"gsm8k/{split}.jsonl"):
            words = row["answer"].splitlines()[0].split()
            chosen, rejected = " ".join(words), " ".join(rng.sample(words, len(words)))
            rows.append({"question": row["question"][-80:], "chosen": chosen, "rejected": rejected})
        return rows

    for split in ("train", "test"):
        write_rows(folder / f"{split}.jsonl", pairs(split))
    source = f"data.sources={{{folder}/train.jsonl:1}} data.seq_len=256 data.batch_size=8"
    lines = []
    for name in ("dpo", "orm"):
        settings = f"+experiment={name} {TINY} {source} eval.validation.max_steps=500"
        before, after = before_and_after(folder / name, f"{settings} logging.freq=100", 400)
        lines.append(
            f"| {name}, held-out accuracy | {before['accuracy']:.2f} | {after['accuracy']:.2f} |"
        )
    return lines


def rl(data: Path, folder: Path) -> list[str]:
    """Name the last of four digits. A short SFT on random answers teaches only the format."""
    rng = random.Random(0)
    numbers = [f"{number:04}" for number in rng.sample(range(10_000), 4500)]
    for name, part in (("train", numbers[500:]), ("test", numbers[:500])):
        rows = [{"prompt": f"{number}=", "answer": number[-1]} for number in part]
        write_rows(folder / f"{name}.jsonl", rows)
    guesses = [{"prompt": f"{n}=", "completion": rng.choice("0123456789")} for n in numbers[500:]]
    write_rows(folder / "guesses.jsonl", guesses)
    small = f"{TINY} data.tokenizer.name=bytes logging.freq=50 data.seq_len=16 data.packing=false"
    guessing = f"data.sources={{{folder}/guesses.jsonl:1}} data.global_batch_size=64 eval=none"
    settings = f"+experiment=sft {small} {guessing} data.batch_size=64 steps=60 optim.lr=3e-3"
    bl.Trainer(bl.load_config([*settings.split(), f"dump_dir={folder}/start"])).fit()
    lines = []
    for name, own in (("grpo", "16"), ("ppo", "128 objective.kl_coef=0.01"), ("online_dpo", "64")):
        settings = (
            f"+experiment={name} {small} init_from={folder}/start optim.lr=3e-4 "
            f"data.sources={{{folder}/train.jsonl:1}} objective.rollout.max_new_tokens=2 "
            f"eval.validation.max_steps=500 data.batch_size=128 data.global_batch_size={own}"
        )
        before, after = before_and_after(folder / name, settings, 150)
        lines.append(
            f"| {name}, held-out reward | {before['reward']:.2f} | {after['reward']:.2f} |"
        )
    return lines


def main() -> None:
    parts = {"sft": sft, "preferences": preferences, "rl": rl}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds gsm8k/")
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments, lines = parser.parse_args(), []
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            lines += parts[part](arguments.data.absolute(), Path(folder))
    print("| figure | before | after |", "| --- | --- | --- |", *lines, sep="\n")


if __name__ == "__main__":
    main()
