"""Whether RL teaches a model to use a calculator: python -m scripts.bench.tool_use

A tiny model starts from random weights. SFT first shows it how to ask the calculator for a sum of
two numbers of three digits. It then teaches it a bad habit: to answer at once nine times in ten,
which the model is too small to get right. RL rewards right answers alone, and never the use of the
tool. The same RL without a calculator is the control.
"""

import argparse
import random
import tempfile
from pathlib import Path

import bytelatent as bl
from bytelatent.system.files import write_rows
from scripts.bench.learning import TINY, before_and_after

CALCULATOR = Path(__file__).parents[2] / "examples/calculator.py"
SMALL = f"{TINY} data.tokenizer.name=bytes data.seq_len=48 data.packing=false logging.freq=50"
HELD_OUT, FOR_SFT, FOR_RL = 500, 20_000, 4000
# A stage of SFT -> the share of its answers that use the calculator, its steps and its rate.
STAGES = {"calls": (1.0, 600, 3e-3), "habit": (0.1, 100, 1e-3)}


def write_data(folder: Path, seed: int) -> None:
    """No pair of numbers is in two of the three sets."""
    rng = random.Random(seed)
    drawn = rng.sample(range(900 * 900), HELD_OUT + FOR_RL + FOR_SFT)
    pairs = [(100 + number // 900, 100 + number % 900) for number in drawn]
    questions = [{"prompt": f"{a}+{b}=", "answer": str(a + b)} for a, b in pairs]
    write_rows(folder / "test.jsonl", questions[:HELD_OUT])
    write_rows(folder / "train.jsonl", questions[HELD_OUT:-FOR_SFT])

    for stage, (share_of_calls, _, _) in STAGES.items():
        demonstrations = []
        for a, b in pairs[-FOR_SFT:]:
            call = f"<calc>{a}+{b}</calc>{a + b}\n" if rng.random() < share_of_calls else ""
            demonstrations.append({"prompt": f"{a}+{b}=", "completion": f"{call}{a + b}"})
        write_rows(folder / f"{stage}.jsonl", demonstrations)


def demonstrate(folder: Path, seed: int) -> None:
    origin = "model.n_layers=2"
    for stage, (_, steps, rate) in STAGES.items():
        settings = (
            f"+experiment=sft {SMALL} {origin} data.sources={{{folder}/{stage}.jsonl:1}} "
            f"data.global_batch_size=32 data.batch_size=32 steps={steps} optim.lr={rate} "
            f"optim.warmup=30 eval=none seed={seed} dump_dir={folder}/{stage}"
        )
        bl.Trainer(bl.load_config(settings.split())).fit()
        origin = f"init_from={folder}/{stage}"


def reinforce(folder: Path, steps: int, seed: int, has_calculator: bool) -> str:
    """A row of the table."""
    name = "with the calculator" if has_calculator else "without it"
    settings = (
        f"+experiment=grpo {SMALL} init_from={folder}/habit seed={seed} optim.lr=3e-4 "
        f"data.sources={{{folder}/train.jsonl:1}} objective.rollout.max_new_tokens=36 "
        f"objective.kl_coef=0 objective.reward.verifier=true data.global_batch_size=16 "
        f"data.batch_size=16 eval.validation.max_steps={HELD_OUT}"
    )
    if has_calculator:
        settings += f" plugins=[{CALCULATOR}] objective.environment.name=calculator"
    before, after = before_and_after(folder / name.split()[0], settings, steps)
    turns = f"{before.get('turns', 1):.2f} | {after.get('turns', 1):.2f}"
    return f"| {name} | {before['reward']:.1%} | {after['reward']:.1%} | {turns} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rl-steps", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, seed = Path(scratch), arguments.seed
        write_data(folder, seed)
        demonstrate(folder, seed)
        lines = [reinforce(folder, arguments.rl_steps, seed, each) for each in (True, False)]
    heading = "| GRPO | held-out sums right, before | after | turns, before | after |"
    print(heading, "| --- " * 5 + "|", *lines, sep="\n")


if __name__ == "__main__":
    main()
