"""Runs the benchmarks, one after the other, and prints their tables.

  python -m scripts.bench --data DATA_DIR             all of them, which takes hours on 2 cores
  python -m scripts.bench dense packed > figures.md   some

Progress goes to standard error. Each part is a module here, whose --help has more settings.
"""

import argparse
import os
import subprocess
import sys
import tempfile

# Name -> a module, and its arguments.
PARTS = {
    "dense": "train_step --shape cpu",
    "smollm2": "train_step --shape smollm2 --rounds 2",
    "packed": "train_step --shape packed --rounds 2",
    "vocabulary": "train_step --shape vocabulary --rounds 1",
    "convergence": "convergence {data}",
    "ablations": "ablations {data}",
    "waiting": "waiting",
    "scoring": "scoring {data}/eval",
    "generation": "generation --rounds 4",
    "sampling": "sampling {data} ragged gsm8k",
    "tuning": "tuning {data} --rounds 1",
    "grpo": "grpo {data}",
    "distill_replies": "distillation {data} replies",
    "distill_long": "distillation {data} long --steps 1",
    "distill_samples": "distillation {data} samples",
    "experts": "experts --rounds 2 --steps 4",
    "hybrids": "hybrids {data}",
    "diffusion": "diffusion {data} speed",
    "blt": "blt {data} training generation",
    "corpus": "corpus {scratch}",
    "large_inputs": "large_inputs",
    "chat_scaling": "chat_scaling",
    "planner": "memory",
    "published_scores": "published_scores {data}/eval",
    "tuning_learns": "learning {data}",
    "tool_use_learns": "tool_use",
    "distillation_learns": "distillation_learns {data}",
    "experts_balance": "experts --balance",
    "diffusion_learns": "diffusion {data} reversal gsm8k",
    "blt_learns": "blt {data} quality",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m scripts.bench", None, __doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="\n".join(PARTS))
    parser.add_argument(
        "--data",
        default=os.environ.get("BYTELATENT_TEST_DATA"),
        help="the folder of public data that docs/performance.md describes",
    )
    arguments = parser.parse_args()
    parts, failed = arguments.parts or list(PARTS), []
    for part in parts:
        if part not in PARTS:
            parser.error(f"there is no part {part}. The parts are: {', '.join(PARTS)}.")
        if "{data}" in PARTS[part] and not arguments.data:
            parser.error(f"{part} needs --data.")
    for part in parts:
        print(f"\n## {part}\n", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            words = (w.format(data=arguments.data, scratch=scratch) for w in PARTS[part].split())
            command = [sys.executable, "-u", "-m", f"scripts.bench.{next(words)}", *words]
            failed += [part] * bool(subprocess.run(command).returncode)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
