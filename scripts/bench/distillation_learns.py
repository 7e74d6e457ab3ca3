"""Does a teacher teach more than the labels? python -m scripts.bench.distillation_learns DATA_DIR

The same small student, from the same initial weights, sees the same batches of web text once: with
the labels alone, and with SmolLM2-135M's distributions alone. The rate is the one at which the
labels do best, so it favours them. Both are scored by their cross-entropy on held-out pages.
"""

import argparse
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import bytelatent as bl
from bytelatent.system.files import write_rows
from scripts.bench.web_text import write_texts

TEACHER = "HuggingFaceTB/SmolLM2-135M"
RATES = (3e-3, 1e-2, 3e-2)
STUDENT = f"""
    init_from=null epochs=null
    model.dim=64 model.n_layers=2 model.n_heads=2 model.weight_tying=true
    data.tokenizer.name=hf data.tokenizer.path={TEACHER} data.add_bos=false
    data.seq_len=128 data.batch_size=4 data.global_batch_size=4 data.load_async=false
    optim.warmup=10 checkpoint.dump.every=null checkpoint.eval.every=null logging.freq=20
"""
LABELS = "+experiment=sft objective=next_token data.packing=false"
DISTILLED = f"+experiment=distill objective.teacher={TEACHER} objective.records=text"


def held_out_loss(folder: Path, method: str, rate: float, steps: int, seed: int) -> float:
    with tempfile.TemporaryDirectory() as run_folder, redirect_stdout(sys.stderr):
        settings = f"{STUDENT} {method} optim.lr={rate} steps={steps} seed={seed}".split()
        paths = [f"data.root_dir={folder}", "data.sources={web:1}", f"dump_dir={run_folder}"]
        run = bl.Trainer(bl.load_config(settings + paths)).fit()
        return run.evals.query("metric == 'loss'")["value"].item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds megatron/")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=42)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "web").mkdir()
        held_out = write_texts(arguments.data, folder / "web")
        (folder / "web/bpe.tiktoken").unlink()
        write_rows(folder / "web/web.val.jsonl", [{"text": text} for text in held_out])

        print("| student | rate | held-out loss |\n| --- | --- | --- |")
        losses = {}
        for rate in RATES:
            losses[rate] = held_out_loss(folder, LABELS, rate, arguments.steps, arguments.seed)
            print(f"| labels alone | {rate:g} | {losses[rate]:.3f} |", flush=True)
        rate = min(RATES, key=losses.__getitem__)
        distilled = held_out_loss(folder, DISTILLED, rate, arguments.steps, arguments.seed)
        print(f"| distilled | {rate:g} | {distilled:.3f} |")
    if not distilled < losses[rate]:
        sys.exit("The distilled student is no better.")


if __name__ == "__main__":
    main()
