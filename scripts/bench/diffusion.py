"""Block diffusion: python -m scripts.bench.diffusion DATA_DIR [reversal gsm8k speed]

reversal trains a small DiffusionGemma from scratch, and samples held-out prompts. gsm8k turns
SmolLM2 into a denoiser. speed times a step against the same loss on transformers' model.
"""

import argparse
import random
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import bytelatent as bl
from bytelatent.data.examples.loader import Collator, Cursor, PlannedRows
from bytelatent.objectives.building import build_objective
from bytelatent.pretrained.base import Pretrained
from bytelatent.pretrained.export import export
from bytelatent.pretrained.starting import random_weights
from bytelatent.run.preflight import preflight
from bytelatent.system.files import write_rows
from scripts.bench.contest import OURS, Result, race
from scripts.bench.learning import TINY, before_and_after
from scripts.bench.steps import TUNED, run_ours, timed, tune_allocator_for

RECIPE = f"+experiment=diffusion_gemma_gsm8k {TINY} distributed.full_activation_checkpointing=false"
DIGITS, HELD_OUT = 15, 200
REVERSAL = (
    f"{RECIPE} eval=none data.tokenizer.name=bytes model.n_layers=2 model.sliding_window=32 "
    "model.diffusion.canvas_length=8 model.attention_scale=0.25 data.pad_to_multiple=1 "
    "data.batch_size=32 data.global_batch_size=32 optim.lr=3e-3 optim.warmup=25 optim.beta1=0.9 "
    "optim.lr_min_ratio=0.01 steps=3000 logging.freq=100"
)
# The recipe's model at about an eighth of each width, with its canvas and its rows.
SPEED = (
    f"{RECIPE} eval=none model.dim=384 model.n_layers=6 model.n_heads=6 model.n_kv_heads=3 "
    "model.head_dim=64 model.full_layers.head_dim=128 model.full_layers.n_kv_heads=1 "
    "model.ffn_dim=288 model.moe={n_experts:32,top_k:4,expert_dim:96,shared_dim:288} "
    "model.vocab_size=32768 model.window_pattern=SSSSSF model.sliding_window=1024 "
    "model.diffusion.canvas_length=256 data.seq_len=1024 data.pad_to_multiple=256 "
    "data.batch_size=1 data.global_batch_size=4 optim.lr=1e-5 optim.warmup=0 steps=100 "
    "optim.scheduler=constant distributed.compile=true"
)
WARMUP = 5  # steps, by which each kind of pass has met rows of two lengths and is compiled
# "our shortcuts" leaves out the first pass where its result would be zeroed.
PEERS = ["transformers", "transformers, our shortcuts, compiled" + TUNED]


def reversal(data: Path, folder: Path) -> None:
    rng = random.Random(0)
    numbers = [f"{n:0{DIGITS}}" for n in rng.sample(range(10**DIGITS), 96_000 + HELD_OUT)]
    rows = [{"prompt": f"{number}=", "completion": number[::-1]} for number in numbers]
    write_rows(folder / "reversal.jsonl", rows[HELD_OUT:])
    settings = f"{REVERSAL} data.sources={{{folder}/reversal.jsonl:1}} dump_dir={folder}/run"
    bl.Trainer(bl.load_config(settings.split())).fit()
    model, passes = bl.load(folder / "run"), list[None]()
    model._decoder.register_forward_pre_hook(lambda *_: passes.append(None))
    right = sum(
        model.generate([row["prompt"]], seed=seed, max_new_tokens=32) == [row["completion"]]
        for seed, row in enumerate(rows[:HELD_OUT])
    )
    print(
        f"Reversed {right} of {HELD_OUT} held-out numbers, in {len(passes) / HELD_OUT:.1f} forward "
        f"passes each, the encoder's included, for {DIGITS + 1} tokens."
    )


def gsm8k(data: Path, folder: Path) -> None:
    settings = f"+experiment=block_diffusion data.sources={{{data}/gsm8k/train.jsonl:1}}"
    settings += " data.global_batch_size=2 data.batch_size=1 eval.validation.max_steps=32"
    before, after = before_and_after(folder, settings, 40)
    for term in ("denoising", "encoder"):
        print(f"SmolLM2 on GSM8K, held-out {term} loss: {before[term]:.3f} to {after[term]:.3f}")


def their_sums(model: Any, batch: bl.Batch, has_shortcuts: bool) -> tuple[Tensor, Tensor]:
    """For one row. Only positions that are scored go through the head."""
    from transformers import DynamicCache

    size, length = model.config.canvas_length, int(batch.loss_weights[0].sum())
    clean, noisy = batch.tokens[:, :-size], batch.tokens[:, -size:]
    encoded = model.model.encoder(clean, cache=DynamicCache())
    states = encoded.last_hidden_state[0, : length - size]
    encoder = model.next_token_loss(states, batch.targets[0, : length - size])
    places = torch.arange(batch.tokens.shape[1])
    seen = (places < batch.positions[0, -size]) | (places >= clean.shape[1])
    mask = seen.expand(1, 1, size, -1)  # the window is as long as a row
    options = {
        "cache": encoded.cache,
        "decoder_input_ids": noisy,
        "decoder_position_ids": batch.positions[:, -size:],
        "decoder_attention_mask": {"sliding_attention": mask, "full_attention": mask},
    }
    is_conditioned = len(batch.model_inputs["conditioned"]) > 0
    if is_conditioned or not has_shortcuts:
        with torch.no_grad():
            options["self_conditioning_logits"] = model(**options).logits
        options["self_conditioning_mask"] = torch.tensor([is_conditioned])
    states = model.model(**options).last_hidden_state[0]
    return model.next_token_loss(states, batch.targets[0, -size:]), encoder


def run_peer(config: bl.RunConfig, steps: int, name: str) -> Result:
    from transformers import DiffusionGemmaForBlockDiffusion

    tune_allocator_for(name)
    run, optim = preflight(config, ranks=1), config.optim
    model = DiffusionGemmaForBlockDiffusion.from_pretrained(config.init_from).train()

    def head_loss(states: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(30 * (model.lm_head(states) / 30).tanh(), targets, reduction="sum")

    model.next_token_loss = torch.compile(head_loss, dynamic=True, disable="compiled" not in name)
    for layer in (*model.model.decoder.layers, *model.model.encoder.language_model.layers):
        layer.router.requires_grad_(False)
        if "compiled" in name:
            for part in layer.children():  # a whole layer would compile anew for each cache slot
                part.compile() if part is not layer.self_attn else None
    learning = [each for each in model.parameters() if each.requires_grad]
    betas, decay = (optim.beta1, optim.beta2), optim.weight_decay
    optimizer = torch.optim.AdamW(learning, optim.lr, betas, optim.epsilon, decay, fused=True)
    assert run.plan is not None
    rows = PlannedRows(Cursor(run.plan, None), Collator(run.config.data))
    objective = build_objective(
        run.config.objective, run.manifest.model, run.corpus.tokenizer, run.config.seed
    )

    def step() -> float:
        batches, total = list(map(objective.prepare, rows.next_update())), 0.0
        counts = [sum(objective.counts(b)[term] for b in batches) for term in objective.weights]
        for batch in batches:
            sums = their_sums(model, batch, "shortcuts" in name)
            (loss := sums[0] / counts[0] + sums[1] / counts[1]).backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(learning, optim.clip or float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        return total

    return timed(step, config, steps, WARMUP)


def write_start(config: bl.RunConfig, folder: Path) -> None:
    """Random weights. Attention has no scale of its own, so the queries' gain supplies one."""
    shape = preflight(config, ranks=1).manifest.model

    def read(tensors: Mapping[str, Tensor]) -> None:
        random_weights(shape, config.seed)(tensors)
        for gain in (each for name, each in tensors.items() if "query_norm" in name):
            gain *= len(gain) ** -0.5

    export(Pretrained("", shape, lambda: read, None), folder, "fp32", shard_bytes=2e7, check=False)


def contend(data: Path, scratch: Path, name: str, steps: int) -> Result:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    settings = f"{SPEED} data.sources={{{data}/gsm8k/train.jsonl:1}} dump_dir={folder}/run"
    write_start(bl.load_config(settings.split()), folder / "start")
    config = bl.load_config([*settings.split(), f"init_from={folder}/start"])
    result = run_ours(config, steps, WARMUP) if name == OURS else run_peer(config, steps, name)
    result.speed *= config.data.rows_per_update / config.data.seq_len
    result.matmul_limit = None
    return result


def speed(data: Path, folder: Path) -> None:
    """A router's near tie may fall either way, hence the tolerance."""
    compiled = [OURS, PEERS[-1]]
    race(partial(contend, data, folder), [OURS, *PEERS], 3, 4, 1e-2, "examples/s", compiled)


def main() -> None:
    parts = {"reversal": reversal, "gsm8k": gsm8k, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds gsm8k/")
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        data, folder = arguments.data.absolute(), Path(name)
        for part in arguments.parts:
            parts[part](data, folder)


if __name__ == "__main__":
    main()
