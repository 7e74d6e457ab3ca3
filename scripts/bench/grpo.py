"""A GRPO step against TRL's, sampling included: python -m scripts.bench.grpo DATA_DIR

SmolLM2-135M-Instruct answers GSM8K's questions, in fp32. Each contender has a process of its own,
and takes the same prompts in the same order. The first step is not timed. The two draw different
random numbers, so the table gives the tokens that each one sampled.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

import bytelatent as bl
from bytelatent.system.files import read_rows, write_rows
from bytelatent.system.host import peak_resident_bytes
from scripts.bench.contest import OURS, in_own_process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, NEW_TOKENS, LEARNING_RATE = 2, 8, 64, 1e-6
# Name -> the completions in a pass, and further arguments.
PEERS: dict[str, tuple[int, dict[str, Any]]] = {
    "TRL, 4 in a pass": (4, {}),
    "TRL, 8 in a pass": (8, {}),
    "TRL, 16 in a pass": (16, {}),
    "TRL, 4 in a pass, static cache": (4, {"cache_implementation": "static"}),
    "TRL, 8 in a pass, static cache": (8, {"cache_implementation": "static"}),
    "TRL, 8 in a pass, continuous batching": (8, {"use_transformers_continuous_batching": True}),
}
# Each takes about two minutes, so the others run only if --peers names them.
USUAL_PEER = "TRL, 8 in a pass, static cache"


class Timing(NamedTuple):
    seconds: float
    """Of a step."""
    length: float
    """Of a completion."""
    peak_bytes: int


def reward_of(text: str) -> float:
    """It costs nothing, and tells a group's completions apart."""
    return float(sum(map(ord, text)) % 5)


def conversations(data: Path, steps: int) -> list[dict[str, Any]]:
    rows = read_rows(data / "gsm8k/train.jsonl")[: PROMPTS * (steps + 2)]
    return [{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]


def run_ours(rows: list[dict[str, Any]], steps: int, folder: Path) -> tuple[float, float]:
    """The run has a step more than is taken, since the last one would save a checkpoint."""
    write_rows(folder / "train.jsonl", rows)
    settings = (
        f"+experiment=grpo init_from={MODEL} data.sources={{{folder}/train.jsonl:1}} eval=none "
        f"data.shuffle=false data.global_batch_size={PROMPTS} data.batch_size=1 "
        f"objective.samples={SAMPLES} objective.rollout.max_new_tokens={NEW_TOKENS} "
        "objective.kl_coef=0 objective.share_prompts=true objective.rollout.draw=race "
        "data.pad_to_multiple=1 optim.warmup=0 "
        f"optim.lr={LEARNING_RATE} steps={steps + 2} dump_dir={folder}/run"
    )
    config = bl.load_config(settings.split())
    with bl.Trainer(config, reward=lambda prompt, text, record: reward_of(text)) as trainer:
        trainer.step()
        start = time.perf_counter()
        lengths = [trainer.step()["length"] for _ in range(steps)]
        return (time.perf_counter() - start) / steps, statistics.fmean(lengths)


def run_peer(
    name: str, rows: list[dict[str, Any]], steps: int, folder: Path
) -> tuple[float, float]:
    import datasets
    import transformers
    import trl

    size, options = PEERS[name]
    arguments = trl.GRPOConfig(
        str(folder),
        per_device_train_batch_size=size,
        gradient_accumulation_steps=PROMPTS * SAMPLES // size,
        num_generations=SAMPLES,
        max_completion_length=NEW_TOKENS,
        max_steps=steps + 1,
        learning_rate=LEARNING_RATE,
        shuffle_dataset=False,
        optim="adamw_torch_fused",
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    ends_of_steps: list[float] = []
    lengths: list[float] = []

    class Stopwatch(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **others: Any) -> None:
            ends_of_steps.append(time.perf_counter())

    def reward(completions: Any, completion_ids: Any, **others: Any) -> list[float]:
        lengths.append(statistics.fmean(map(len, completion_ids)))
        return [reward_of(each[0]["content"]) for each in completions]

    trl.GRPOTrainer(
        MODEL,
        reward_funcs=reward,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        callbacks=[Stopwatch()],
    ).train()
    return (ends_of_steps[-1] - ends_of_steps[0]) / steps, statistics.fmean(lengths[1:])


def contend(data: Path, name: str, steps: int) -> Timing:
    with tempfile.TemporaryDirectory() as scratch:
        rows, folder = conversations(data, steps), Path(scratch)
        if name == OURS:
            return Timing(*run_ours(rows, steps, folder), peak_resident_bytes())
        return Timing(*run_peer(name, rows, steps, folder), peak_resident_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds gsm8k/")
    parser.add_argument("--steps", type=int, default=2, help="that are timed")
    parser.add_argument("--peers", nargs="*", default=[USUAL_PEER], choices=list(PEERS))
    arguments = parser.parse_args()
    timings = {
        name: in_own_process(contend, arguments.data, name, arguments.steps)
        for name in [OURS, *arguments.peers]
    }
    print("\n| GRPO | seconds a step | tokens a completion | peak GB | our speed |")
    print("| --- " * 5 + "|")
    for name, own in timings.items():
        figures = f"{own.seconds:.1f} | {own.length:.1f} | {own.peak_bytes / 1e9:.2f}"
        print(f"| {name} | {figures} | {own.seconds / timings[OURS].seconds:.2f}x |")


if __name__ == "__main__":
    main()
