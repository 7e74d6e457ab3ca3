"""The Byte Latent Transformer: python -m scripts.bench.blt DATA_DIR [quality training generation]

quality trains five small models with equal FLOPs on web text. The others time a BLT against
transformers', from the same weights.
"""

import argparse
import math
import random
import re
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

import bytelatent as bl
from bytelatent.data.corpus import config_tokenizer
from bytelatent.evaluation.validation import measure
from bytelatent.models.building import on_meta
from bytelatent.pretrained.export import export
from bytelatent.pretrained.locate import locate
from bytelatent.run.preflight import complete_model
from scripts.bench.contest import OURS, Result, print_rates, race, take_turns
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
from scripts.bench.web_text import write_texts

FLOPS, ROW_BYTES = 8e12, 256
QUIET = (
    "+experiment=debug optim=wsd eval=none checkpoint.dump.every=null checkpoint.eval.every=null "
    "logging.freq=100"
)
PLAIN = (
    f"{QUIET} optim.lr=3e-3 optim.warmup=30 model.multiple_of=32 model.n_kv_heads=null "
    f"data.seq_len={ROW_BYTES} data.batch_size=8 data.global_batch_size=8"
)
SMALL_BLT = (
    "model={dim:128,n_layers:2,n_heads:4,sliding_window:128,"
    "blt:{hash_rows:4002,latent:{dim:256,n_layers:4}}}"
)
# A quarter of blt_1b's widths, and about a third of its depths.
TIMED_BLT = (
    "model={dim:256,n_layers:3,n_heads:4,sliding_window:512,blt:{hash_rows:10002,"
    "latent:{dim:512,n_layers:8,n_heads:4},entropy:{dim:192,n_layers:4,n_heads:3}}}"
)
LONG_ROWS = "data.seq_len=4096 data.batch_size=1 data.global_batch_size=1 data.doc_masking=false"
TIMED = f"{QUIET} {LONG_ROWS} {STEADY} optim.lr=1e-4 distributed.compile=true"
PEERS = ["transformers" + TUNED, "transformers, compiled" + TUNED]


def misspelt(text: str, rng: random.Random) -> str:
    """One word in five has a letter dropped, doubled, swapped with the next, or in capitals."""

    def slip(match: re.Match[str]) -> str:
        word, at = match[0], rng.randrange(len(match[0]) - 1)
        a, b = word[at], word[at + 1]
        slipped = word[:at] + rng.choice([b, a + a + b, b + a, a.upper() + b]) + word[at + 2 :]
        return slipped if rng.random() < 0.2 else word

    return re.sub(r"[a-z]{3,}", slip, text)


def config_of(settings: str, folder: Path, name: str, *more: str) -> bl.RunConfig:
    # A source's name seeds its order, so the scratch folder stays out of it.
    places = [f"data.root_dir={folder}", "data.sources={web.jsonl:1}", f"dump_dir={folder}/{name}"]
    return bl.load_config([*settings.split(), *places, *more])


def train_within(flops: float, settings: str, folder: Path, name: str) -> bl.Run:
    config = config_of(settings, folder, name)
    model = on_meta(complete_model(config, config_tokenizer(config.data.tokenizer)))
    tokens = config.data.rows_per_update * config.data.seq_len
    steps = round(flops / (tokens * model.flops_per_token(config.data.seq_len)))
    return bl.Trainer(config_of(settings, folder, name, f"steps={steps}")).fit()


def quality(data: Path, folder: Path) -> None:
    clean, rng = write_texts(data, folder), random.Random(0)
    noisy = [misspelt(text, rng) for text in clean]
    entropy = f"{PLAIN} model={{dim:64,n_layers:2,n_heads:2,sliding_window:64}} optim.lr=8e-3"
    train_within(FLOPS / 10, entropy, folder, "entropy")
    gaps = sum(len(re.findall(r"[^a-zA-Z0-9]+", text)) for text in clean)
    word = f"{sum(len(text.encode()) for text in clean) / gaps:.2f}"
    bpe = f"data.tokenizer={{name:tiktoken,path:{folder}/bpe.tiktoken}} data.seq_len=72"
    contenders = {
        "BLT, entropy patches": f"{SMALL_BLT} patching.entropy_model={folder}/entropy",
        "BLT, space patches": f"{SMALL_BLT} model.blt.patcher={{rule:space,patch_size:{word}}}",
        "BLT, static patches": f"{SMALL_BLT} model.blt.patcher={{rule:static,patch_size:4}}",
        "Byte decoder": "model={dim:160,n_layers:5,n_heads:5}",
        "BPE decoder, 4,096 tokens": f"model={{dim:256,n_layers:5,n_heads:4}} {bpe}",
    }
    lines = ["| model | steps | bytes in a patch or token | bits per byte | misspelt |"]
    for number, (name, settings) in enumerate(contenders.items()):
        steps = (
            train_within(FLOPS, f"{PLAIN} {settings}", folder, str(number)).metrics["step"].max()
        )
        model = bl.load(folder / str(number))
        scores = [measure(model._model, list(texts), add_eos=False) for texts in (clean, noisy)]
        bits = " | ".join(f"{each['nats'] / math.log(2) / each['bytes']:.3f}" for each in scores)
        rows = [text[at : at + ROW_BYTES] for text in clean for at in range(0, 2000, ROW_BYTES)]
        units = sum(len(model.patches(row).starts) for row in rows) if "BLT" in name else 0
        size = scores[0]["bytes"] / (units or scores[0]["tokens"])
        lines.append(f"| {name} | {steps} | {size:.2f} | {bits} |")
    print(*lines, sep="\n")


def write_start(data: Path, folder: Path) -> None:
    """An untrained BLT with a briefly trained entropy model, as a Hugging Face folder."""
    if not (folder / "start").exists():
        write_texts(data, folder)
        settings = f"{PLAIN} {TIMED_BLT} {LONG_ROWS} steps=1 optim.lr=0"
        settings += " patching={entropy_steps:4,calibration_rows:8}"
        bl.Trainer(config_of(settings, folder, "untrained")).fit()
        export(locate(folder / "untrained"), folder / "start", "fp32", 1e9, check=False)


def most_patches(folder: Path, steps: int) -> int:
    """Of a timed row. With less room, we would leave out patches that transformers computes."""
    config = config_of(TIMED, folder, "rows", f"init_from={folder}/start")
    model: Any = bl.load(folder / "start")._decoder
    rows = (batch.tokens for batch in our_batches(config, WARMUP_STEPS + steps))
    return 1 + max(int(model.patcher.ends(model.patcher.of_row(row)).sum()) for row in rows)


def contend(folder: Path, room: int, name: str, steps: int) -> Result:
    with tempfile.TemporaryDirectory(dir=folder) as run:
        own = [f"init_from={folder}/start", f"patching.max_patches={room}"]
        config = config_of(TIMED, folder, Path(run).name, *own)
        if name == OURS:
            return run_ours(config, steps)
        from transformers import BltForCausalLM

        tune_allocator_for(name)
        model = BltForCausalLM.from_pretrained(folder / "start").train()
        for module in model.modules() if "compiled" in name else ():
            if type(module).__name__ in ("BltTransformerLayer", "BltCrossAttention"):
                module.compile()
        batches = our_batches(config, WARMUP_STEPS + steps)
        return timed(plain_step(model, config, batches), config, steps)


def training(data: Path, folder: Path, steps: int = 3) -> None:
    write_start(data, folder)
    print(f"Our rows have room for {(room := most_patches(folder, steps))} patches.")
    contender = partial(contend, folder, room)
    race(contender, [OURS, *PEERS], 2, steps, 1e-3, "bytes/s", [OURS, PEERS[-1]])


def generation(data: Path, folder: Path, new: int = 96) -> None:
    from transformers import BltForCausalLM

    write_start(data, folder)
    ours, theirs = bl.load(folder / "start"), BltForCausalLM.from_pretrained(folder / "start")
    prompt = (data / "wikitext2/test.txt").read_text()[100:228]
    ids = torch.tensor([ours._model.encode_context(prompt)])

    def uncached() -> Any:
        tokens = theirs.generate(ids, max_new_tokens=new, do_sample=False, use_cache=False)
        return ours._model.tokenizer.decode(tokens[0, ids.shape[1] :].tolist())

    contenders = {
        OURS: lambda: ours.generate([prompt], max_new_tokens=new)[0],
        "transformers": uncached,
    }
    seconds, texts = take_turns(contenders, rounds=3)
    if len(set(texts.values())) > 1:
        sys.exit(f"The contenders generate different texts: {texts}")
    print_rates("Generation", seconds, new, "bytes/s")


def main() -> None:
    parts = {"quality": quality, "training": training, "generation": generation}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds megatron/ and wikitext2/")
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in arguments.parts:
            parts[part](arguments.data.absolute(), Path(folder))


if __name__ == "__main__":
    main()
