"""The real trainer against other models' code: python -m scripts.bench.train_step

Each contender runs in a process of its own, in turn, from the same weights and on the same batches.
"""

import argparse
import random
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import bytelatent as bl
from bytelatent.config.layouts import changed
from bytelatent.data import embedded
from bytelatent.parallel.device import device_name
from bytelatent.parallel.world import World
from bytelatent.system.files import write_rows
from scripts.bench import large_lm, titan
from scripts.bench.contest import OURS, Result, race
from scripts.bench.peer import llama_with_our_start, our_batches
from scripts.bench.steps import (
    STEADY,
    TUNED,
    WARMUP_STEPS,
    become_the_only_rank,
    plain_step,
    run_ours,
    timed,
    tune_allocator_for,
)
from scripts.bench.titan_on_gpus import titan_steps

FLOAT8, TITAN = "bytelatent, float8", "torchtitan, compiled"
EAGER, COMPILED = "transformers", "transformers, compiled"
ALL_COMPILED = (COMPILED, COMPILED + TUNED, TITAN, TITAN + TUNED)
SMALL = (
    "model={dim:384,n_layers:6,n_heads:6,ffn_dim:1024,vocab_size:32000,weight_tying:false} "
    "distributed=compiled_fp32"
)
LONG = "data.seq_len=4096 data.batch_size=1"


class Workload(NamedTuple):
    settings: str
    peers: tuple[str, ...]
    steps: int


SHAPES = {
    "cpu": Workload(f"{SMALL} data.seq_len=1024 data.batch_size=2", ALL_COMPILED, 5),
    "smollm2": Workload(
        "model=smollm2_135m data.seq_len=1024 data.batch_size=1 distributed=compiled_fp32",
        ALL_COMPILED,
        3,
    ),
    "packed": Workload(
        f"{SMALL} {LONG} data.doc_masking=true", (EAGER + TUNED, COMPILED + TUNED), 2
    ),
    "vocabulary": Workload(f"{SMALL} {LONG} model.vocab_size=128256", (EAGER,), 1),
    "large_lm": Workload("", (TITAN, FLOAT8, COMPILED), 8),  # the experiment has its settings
}


def short_documents() -> Iterator[str]:
    """Of 128 to 384 bytes."""
    rng, at = random.Random(0), 0
    text = "".join(embedded.texts("python_docs", "*.chunk.*"))
    while at < len(text):
        yield text[at : (at := at + rng.randint(128, 384))]


def contend(shape: str, name: str, steps: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        if shape == "large_lm":
            return contend_on_large_lm(name, steps, Path(folder, "run"))
        settings = [*SHAPES[shape].settings.split(), *STEADY.split(), f"dump_dir='{folder}/run'"]
        if shape == "packed":
            write_rows(Path(folder, "short.jsonl"), ({"text": each} for each in short_documents()))
            settings += [f"data.root_dir={folder}", "data.sources={short.jsonl:1}"]
            settings += ["data.tokenizer={name:bytes,path:null}"]
        config = bl.load_config(settings)
        return run_ours(config, steps) if name == OURS else run_peer(config, steps, name)


def contend_on_large_lm(name: str, steps: int, folder: Path) -> Result:
    warmup = large_lm.WARMUP_STEPS
    float8 = ["distributed.float8=tensorwise"] if name == FLOAT8 else []
    config = large_lm.config(folder, warmup + steps, overrides=float8)
    if name in (OURS, FLOAT8):
        return run_ours(config, steps, warmup)
    if name == TITAN and torch.cuda.is_available():
        become_the_only_rank()
        with titan_steps(config, warmup + steps) as step:
            return timed(step, config, steps, warmup)
    # transformers takes the rows in two passes, so that its logits fit in 80 GB.
    return run_peer(config, steps, name, warmup, passes=2)


def run_peer(
    config: bl.RunConfig, steps: int, name: str, warmup: int = WARMUP_STEPS, passes: int = 1
) -> Result:
    """With SDPA and fused AdamW. If compiled, the model and its loss are one graph."""
    in_passes = changed(config, {"data.batch_size": config.data.batch_size // passes})
    batches = our_batches(in_passes, warmup + steps)
    tune_allocator_for(name)
    if name.startswith(TITAN):
        step = plain_step(titan.llama_with_our_start(config), config, batches, titan.loss, passes)
    else:
        model = llama_with_our_start(config, World.alone().device)
        model = torch.compile(model, disable="compiled" not in name)
        step = plain_step(model, config, batches, passes=passes)
    return timed(step, config, steps, warmup)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="cpu")
    parser.add_argument("--rounds", type=int, help="3 on a CPU, 1 on a GPU")
    parser.add_argument("--steps", type=int, help="timed steps in each round")
    arguments = parser.parse_args()
    workload, on_gpu = SHAPES[arguments.shape], torch.cuda.is_available()
    names = [OURS, *workload.peers]
    if TITAN in names and not titan.is_installed():
        print(f"torchtitan is left out. To add it: {titan.INSTALL}")
        names = [name for name in names if not name.startswith(TITAN)]
    print(f"{device_name(World.alone().device)}; torch {torch.__version__}")
    race(
        partial(contend, arguments.shape),
        names,
        arguments.rounds or (1 if on_gpu else 3),
        arguments.steps or workload.steps,
        tolerance=0.1 if arguments.shape == "large_lm" else 1e-3,  # it alone is in bf16
        compiled=()
        if on_gpu
        else [OURS, *{n.removesuffix(TUNED) for n in names if "compiled" in n}],
    )


if __name__ == "__main__":
    main()
