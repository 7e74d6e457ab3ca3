"""Many samples against transformers and lm-eval: python -m scripts.bench.sampling DATA_DIR

ragged  8 samples each of 16 questions of GSM8K. A sample ends at its own length, which is drawn
        beforehand, so that all contenders write as many tokens.
gsm8k   lm-eval's requests for 64 questions after the same 5 shots. The answers must be the same.

DATA_DIR holds gsm8k/. All compute in fp32 with SmolLM2-135M.
"""

import argparse
import json
import random
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lm_eval.api.samplers import FirstNSampler
from lm_eval.models.huggingface import HFLM
from transformers import (
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    GenerationConfig,
    PreTrainedTokenizerFast,
    StoppingCriteriaList,
)

import bytelatent as bl
from bytelatent.evaluation.config import EvalConfig, HarnessConfig
from bytelatent.evaluation.harness import HarnessModel
from bytelatent.evaluation.tasks import TaskLoader
from bytelatent.generation.config import Sampling
from bytelatent.generation.decoding import decode
from bytelatent.generation.rows import DecodingOptions
from bytelatent.generation.text_model import TextModel
from bytelatent.parallel.world import World
from scripts.bench.contest import OURS, print_rates, take_turns

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPTS, SAMPLES = 16, 8
SHORTEST, LONGEST = 8, 128
Prompts = list[list[int]]


def our_samples(model: TextModel, prompts: Prompts, lengths: list[int]) -> list[int]:
    """Each contender returns the number of tokens that it gave each row."""
    sampling, counts = Sampling(max_new_tokens=LONGEST, temperature=1.0), [0] * len(prompts)

    def is_finished(row: int) -> bool:
        return counts[row] == lengths[row]

    options = DecodingOptions(model.max_tokens)
    seeds = range(len(prompts))
    for step in decode(model.decoder, prompts, sampling, seeds, is_finished, options=options):
        for row in step:
            counts[row] += 1
    return counts


def generate(peer: Any, prompts: Prompts, lengths: list[int], batch_size: int) -> list[int]:
    counts = []
    for first in range(0, len(prompts), batch_size):
        batch = slice(first, first + batch_size)
        counts += _generate_batch(peer, prompts[batch], lengths[batch])
    return counts


def _generate_batch(peer: Any, prompts: Prompts, lengths: list[int]) -> list[int]:
    width = max(map(len, prompts))
    tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])

    def is_finished(so_far: torch.Tensor, scores: object) -> torch.Tensor:
        return so_far.shape[1] - width >= torch.tensor(lengths)

    with torch.inference_mode():
        written = peer.generate(
            input_ids=tokens,
            attention_mask=mask.long(),
            generation_config=_peer_sampling(),
            stopping_criteria=StoppingCriteriaList([is_finished]),
        )
    return [min(length, written.shape[1] - width) for length in lengths]


def batch_continuously(peer: Any, prompts: Prompts, lengths: list[int], tokens: int) -> list[int]:
    settings = ContinuousBatchingConfig(page_size=32, num_blocks=1024, max_batch_tokens=tokens)
    with peer.continuous_batching_context_manager(
        generation_config=_peer_sampling(), continuous_batching_config=settings
    ) as manager:
        for row, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
            manager.add_request(prompt, request_id=str(row), max_new_tokens=length)
        results = [manager.get_result(timeout=3600) for _ in prompts]
    counts = {int(each.request_id): len(each.generated_tokens) for each in results}
    return [counts[row] for row in range(len(prompts))]


def _peer_sampling() -> GenerationConfig:
    return GenerationConfig(do_sample=True, top_k=0, max_new_tokens=LONGEST, pad_token_id=0)


def ragged(ours: TextModel, data_dir: str, rounds: int) -> None:
    lines = Path(data_dir, "gsm8k/test.jsonl").read_text().splitlines()[:PROMPTS]
    texts = [f"Question: {json.loads(line)['question']}\nAnswer:" for line in lines]
    prompts = [ours.encode_context(text) for text in texts for _ in range(SAMPLES)]
    stream = random.Random(0)
    lengths = [stream.randint(SHORTEST, LONGEST) for _ in prompts]

    peer: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    peer.generation_config.eos_token_id = None
    contenders: dict[str, Callable[[], list[int]]] = {
        OURS: partial(our_samples, ours, prompts, lengths)
    }
    for size in (32, 128):
        contenders[f"generate, batch {size}"] = partial(generate, peer, prompts, lengths, size)
    for tokens in (64, 256):
        name = f"continuous batching, {tokens} tokens a pass"
        contenders[name] = partial(batch_continuously, peer, prompts, lengths, tokens)
    seconds, counts = take_turns(contenders, rounds)
    if any(each != lengths for each in counts.values()):
        sys.exit("The samples' lengths differ: they do not do the same work.")
    print_rates("ragged", seconds, sum(lengths), "new tokens/s")


def gsm8k(ours: TextModel, data_dir: str, rounds: int, limit: int, sizes: list[int]) -> None:
    config = EvalConfig(harness=HarnessConfig(tasks=["gsm8k"]), data_dir=data_dir)
    task = TaskLoader(config).load("gsm8k")["tasks"]["gsm8k"]
    task.sampler = FirstNSampler(list(task.fewshot_docs()))
    task.build_all_requests(limit=limit)
    # AutoTokenizer drops the rule for digits from SmolLM2's tokenizer.json, and so asks one of
    # these questions in other tokens than the model was trained on. This class reads all the file.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(MODEL)
    peer = HFLM(MODEL, tokenizer=tokenizer, dtype="float32", device="cpu")

    def with_batch(size: int) -> list[str]:
        peer.batch_size_per_gpu = size
        return peer.generate_until(task.instances, disable_tqdm=True)

    contenders: dict[str, Callable[[], list[str]]] = {
        OURS: partial(HarnessModel(ours, World.alone()).generate_until, task.instances),
        **{f"lm-eval hf, batch {size}": partial(with_batch, size) for size in sizes},
    }
    seconds, answers = take_turns(contenders, rounds)
    for name, theirs in answers.items():
        differing = [number for number in range(limit) if theirs[number] != answers[OURS][number]]
        if differing:
            sys.exit(f"{name} answers {differing} otherwise: they do not do the same work.")
    print_rates("gsm8k", seconds, 60 * limit, "questions/min")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data_dir")
    parser.add_argument("parts", nargs="+", choices=["ragged", "gsm8k"])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--limit", type=int, default=64, help="questions of gsm8k")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 32], help="lm-eval's")
    arguments = parser.parse_args()
    ours = bl.load(MODEL, dtype="fp32")._model
    if "ragged" in arguments.parts:
        ragged(ours, arguments.data_dir, arguments.rounds)
    if "gsm8k" in arguments.parts:
        gsm8k(ours, arguments.data_dir, arguments.rounds, arguments.limit, arguments.batch_sizes)


if __name__ == "__main__":
    main()
