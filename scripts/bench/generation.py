"""Greedy generation against transformers: python -m scripts.bench.generation

Both continue the same prompts in fp32 with a cache, and must write the same text.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import bytelatent as bl
from bytelatent.data import embedded
from bytelatent.parallel.world import World
from scripts.bench.contest import OURS, print_rates, take_turns

MODEL = "HuggingFaceTB/SmolLM2-135M"


def peer_generate(model: Any, tokenizer: Any, prompts: list[str], new_tokens: int) -> list[str]:
    inputs = tokenizer(prompts, return_tensors="pt", padding=True).to(model.device)
    with torch.inference_mode():
        tokens = model.generate(
            **inputs,
            max_new_tokens=new_tokens,
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
        )
    return tokenizer.batch_decode(tokens[:, -new_tokens:], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    ours = bl.load(MODEL, dtype="fp32")
    peer = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(World.alone().device)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = [" ".join(text.split()[:20]) for text in embedded.texts("python_docs", "*.chunk.*")]
    for rows in (1, 16):
        prompts, count = texts[:rows], arguments.new_tokens
        contenders: dict[str, Callable[[], list[str]]] = {
            OURS: partial(ours.generate, prompts, max_new_tokens=count),
            "transformers": partial(peer_generate, peer, tokenizer, prompts, count),
        }
        take_turns(contenders, 1)
        seconds, outputs = take_turns(contenders, arguments.rounds)
        if outputs[OURS] != outputs["transformers"]:
            sys.exit("The texts differ: they do not do the same work.")
        print_rates(f"batch {rows}", seconds, rows * count, "new tokens/s")


if __name__ == "__main__":
    main()
