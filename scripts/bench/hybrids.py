"""Recurrent mixers and multi-token prediction: python -m scripts.bench.hybrids DATA_DIR [PART ...]

speed    a training step of Qwen3-Next and of Mamba-2, against transformers
length   the time for a token, by the length of a row
quality  bits per byte on web text, at equal FLOPs
drafts   speculative decoding, with a model that it trains first
"""

import argparse
import math
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F

import bytelatent as bl
from bytelatent.generation.acceptance import Sampler
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.export import export
from bytelatent.pretrained.starting import random_weights
from bytelatent.run.preflight import preflight
from bytelatent.system.files import read_json
from scripts.bench.contest import OURS, Result, in_own_process, race, take_turns
from scripts.bench.learners import write_corpus
from scripts.bench.peer import our_batches
from scripts.bench.steps import (
    STEADY,
    TUNED,
    WARMUP_STEPS,
    plain_step,
    run_ours,
    timed,
    tune_allocator_for,
)

COMMON = (
    "model.weight_tying=false data.seq_len=1024 data.batch_size=2 data.doc_masking=false "
    "distributed=compiled_fp32"
)
# Heads and states have their published sizes.
SHAPES = {
    "Qwen3-Next": "model=qwen3_next_80b model={dim:512,n_layers:4,n_heads:4,n_kv_heads:1,"
    "vocab_size:null,max_seqlen:null} model.routing.balance_loss=0 "
    "model.moe={n_experts:16,top_k:2,expert_dim:128,shared_dim:128} "
    "model.part_options.gated_deltanet.n_key_heads=4 "
    "model.part_options.gated_deltanet.n_value_heads=8",
    "Mamba-2": "model={dim:512,n_layers:4,mixers:[mamba2],feed_forwards:[false]}",
}
PEERS = {
    "Qwen3-Next": ["eager" + TUNED, "compiled" + TUNED],
    "Mamba-2": [
        f"{form}, chunks of {n}{TUNED}" for form in ("eager", "compiled") for n in (64, 256)
    ],
}
MIXERS = ["gated_deltanet", "mamba2", "min_gru", "min_lstm", "hawk"]
RIVALS = {
    "attention": "",
    **{name: f"model.mixers=[{name}]" for name in MIXERS},
    "3 gated_deltanet, 1 attention": "model.mixers=[gated_deltanet,gated_deltanet,gated_deltanet,"
    "attention]",
    "attention, sequential MTP": "model.mtp.depth=1 model.mtp.loss_weight=0.3",
    "attention, a parallel head": "model.mtp.depth=1 model.mtp.kind=parallel",
}


def run_peer(config: bl.RunConfig, steps: int, name: str) -> Result:
    from transformers import AutoModelForCausalLM

    tune_allocator_for(name)
    shape, folder = preflight(config, ranks=1).manifest.model, Path(config.dump_dir, "start")
    start = Pretrained("", shape, lambda: random_weights(shape, config.seed), None)
    export(start, folder, "fp32", shard_bytes=2e7, check=False)
    chunk = name.partition("chunks of ")[2].partition(",")[0]
    options = {"chunk_size": int(chunk)} if chunk else {"experts_implementation": "grouped_mm"}
    model: Any = AutoModelForCausalLM.from_pretrained(folder, use_cache=False, **options)
    model = torch.compile(model.train(), disable="compiled" not in name)
    batches = our_batches(config, WARMUP_STEPS + steps)
    return timed(plain_step(model, config, batches), config, steps)


def contend(settings: str, name: str, steps: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        config = bl.load_config([*f"{COMMON} {STEADY} {settings}".split(), f"dump_dir='{folder}'"])
        return run_ours(config, steps) if name == OURS else run_peer(config, steps, name)


def speed(corpus: Path) -> None:
    for title, shape in SHAPES.items():
        print(f"\n{title}")
        names = [OURS, *PEERS[title]]
        compiled = [name for name in names if not name.startswith("eager")]
        race(partial(contend, shape), names, 2, 4, tolerance=1e-2, compiled=compiled)


def length(corpus: Path) -> None:
    """Each step has 16,384 tokens, so only the length of a row differs."""
    lengths = (1024, 4096, 16384)
    print(f"| Microseconds for a token | {' | '.join(map(str, lengths))} |")
    print("| --- " * (1 + len(lengths)) + "|")
    for name in ("gated_deltanet", "mamba2", "hawk", "attention"):
        model = f"model={{dim:256,n_layers:1,n_heads:4,mixers:[{name}]}}"
        settings = [f"{model} data.seq_len={n} data.batch_size={16384 // n}" for n in lengths]
        speeds = [in_own_process(contend, each, OURS, 3).speed for each in settings]
        print(f"| {name} | {' | '.join(f'{1e6 / each:.0f}' for each in speeds)} |", flush=True)


@contextmanager
def trained(corpus: Path, settings: str) -> Iterator[bl.Run]:
    """By fast_lm, less the parts that need attention or would do a mixer's work for it."""
    with tempfile.TemporaryDirectory() as folder:
        common = (
            "+experiment=fast_lm model={dim:128,n_layers:4,value_embedding_every:null,smear:false,"
            "bigram_rows:null,sliding_window:null,window_pattern:S} distributed.compile=false "
            f"data.root_dir={corpus} data.sources={{web.jsonl:1}} data.seq_len=256 "
            f"data.tokenizer.path={corpus}/bpe.tiktoken data.batch_size=4 eval=none "
            "logging.freq=100 checkpoint.dump.every=null checkpoint.eval.every=null "
            f"dump_dir={folder}/run"
        )
        with redirect_stdout(sys.stderr):
            run = bl.Trainer(bl.load_config(f"{common} {settings}".split())).fit()
        yield run


def log_likelihood(model: bl.LanguageModel, texts: list[str]) -> float:
    """In rows as long as training's."""
    tokenizer = model._model.tokenizer
    ids = torch.tensor(
        [id_ for text in texts for id_ in tokenizer.encode_document(text, True, False)]
    )
    total = 0.0
    for inputs, targets in zip(ids[:-1].split(256), ids[1:].split(256), strict=True):
        total -= F.cross_entropy(model.logits(inputs[None])[0], targets, reduction="sum").item()
    return total


def quality(corpus: Path) -> None:
    texts = read_json(corpus / "held_out.json")
    size = sum(len(text.encode()) for text in texts)
    print("| Model | Steps | Bits per byte, by seed |\n| --- | --- | --- |")
    for title, settings in RIVALS.items():
        bits = []
        for seed in (1, 2):
            with trained(corpus, f"{settings} flops=2e12 seed={seed}") as run:
                model, steps = bl.load(run.path), run.metrics["step"].max()
                bits.append(-log_likelihood(model, texts) / math.log(2) / size)
        print(f"| {title} | {steps} | {'; '.join(f'{each:.3f}' for each in bits)} |", flush=True)


def drafts(corpus: Path) -> None:
    prompts = [text[:100] for text in read_json(corpus / "held_out.json")[:8]]
    settings = "model.dim=192 model.n_heads=3 model.n_layers=8 model.mtp={depth:1,loss_weight:0.3}"
    with trained(corpus, f"{settings} steps=300") as run:
        compare_decoding(run.path, prompts)


def compare_decoding(path: Path, prompts: list[str]) -> None:
    models = {depth: bl.load(path, draft_tokens=depth) for depth in (0, 1)}
    accepted: list[int] = []
    judge = Sampler.judge

    def counting(*arguments: Any) -> Any:
        counts, tokens = judge(*arguments)
        accepted.extend(counts.tolist())
        return counts, tokens

    def write(depth: int, temperature: float) -> list[Any]:
        options: dict[str, Any] = {"max_new_tokens": 64, "temperature": temperature}
        return [models[depth].generate([prompt], **options) for prompt in prompts]

    print("| Temperature | Drafts accepted | Speed | The same text |\n| --- | --- | --- | --- |")
    for temperature in (0.0, 1.0):
        accepted.clear()
        with patch.object(Sampler, "judge", counting):
            write(1, temperature)
        contenders = {str(depth): partial(write, depth, temperature) for depth in models}
        seconds, texts = take_turns(contenders, rounds=3)
        gain = statistics.median(seconds["0"]) / statistics.median(seconds["1"])
        share, is_same = statistics.fmean(accepted), texts["0"] == texts["1"]
        print(f"| {temperature} | {share:.0%} | {gain:.2f}x | {is_same} |", flush=True)


PARTS = {"speed": speed, "length": length, "quality": quality, "drafts": drafts}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the folder that holds megatron/")
    parser.add_argument("parts", nargs="*", help="by default, all of them")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}. The parts are: {', '.join(PARTS)}.")
    with tempfile.TemporaryDirectory() as folder:
        write_corpus("web", arguments.data, corpus := Path(folder, "web"))
        for part in arguments.parts or PARTS:
            PARTS[part](corpus)


if __name__ == "__main__":
    main()
