"""GPT-2 on all of LAMBADA and PIQA: python -m scripts.bench.published_scores DATA_DIR

DATA_DIR holds lambada_openai/ and piqa/, as eval.data_dir does.
"""

import argparse
import sys
import time

import bytelatent as bl

# What lm-eval 0.4.13's hf back end gives for openai-community/gpt2, zero-shot, in fp32.
EXPECTED = {
    ("lambada_openai", "acc"): "0.3256",
    ("lambada_openai", "perplexity"): "40.055",
    ("piqa", "acc"): "0.6273",
    ("piqa", "acc_norm"): "0.6251",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir")
    data_dir, start = parser.parse_args().data_dir, time.perf_counter()
    model = bl.load("openai-community/gpt2", dtype="fp32")
    rows = model.evaluate(["lambada_openai", "piqa"], data_dir=data_dir).to_dict("records")
    values = {(row["task"], row["metric"]): row["value"] for row in rows}
    ours = {key: f"{values[key]:.{len(text.partition('.')[2])}f}" for key, text in EXPECTED.items()}
    print("| task | metric | ours | lm-eval's hf back end |\n| --- | --- | --- | --- |")
    for (task, metric), expected in EXPECTED.items():
        print(f"| {task} | {metric} | {ours[task, metric]} | {expected} |")
    print(f"{(time.perf_counter() - start) / 60:.1f} minutes")
    if ours != EXPECTED:
        sys.exit("The figures differ.")


if __name__ == "__main__":
    main()
