"""Short runs from scratch, by our trainer and by its peers, on the same batches."""

import importlib
import json
import math
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import bytelatent as bl
from bytelatent.data.bpe import train_bpe
from bytelatent.data.tokenizers import load_tokenizer
from bytelatent.models.head import VocabularyHead
from bytelatent.system.files import write_rows
from scripts.bench.peer import llama_with_our_start, our_batches
from scripts.bench.steps import plain_step
from scripts.bench.web_text import write_texts

LENGTH, VOCABULARY = 256, 4096
# A setting's name -> what its usual value is multiplied by. `rate` multiplies all rates.
Factors = Mapping[str, float]


class Outcome(NamedTuple):
    loss: float
    seconds: float


@dataclass(frozen=True)
class Task:
    folder: Path
    """From `write_corpus`."""
    layers: int
    dim: int
    rows: int = 4

    @contextmanager
    def config(self, steps: int, seed: int, overrides: Sequence[str]) -> Iterator[bl.RunConfig]:
        with tempfile.TemporaryDirectory() as scratch:
            settings = (
                f"model.n_layers={self.layers} model.dim={self.dim} model.n_heads={self.dim // 64} "
                f"steps={steps + 1} seed={seed} data.seq_len={LENGTH} data.batch_size={self.rows} "
                f"data.root_dir={self.folder} data.sources={{web.jsonl:1}} dump_dir={scratch}/run "
                f"data.tokenizer.path={self.folder}/bpe.tiktoken eval=none logging.freq=1000 "
                "checkpoint.dump.every=null checkpoint.eval.every=null"
            )
            # A run's last step saves it, so each has one more than is taken.
            yield bl.load_config([*settings.split(), *overrides])

    def outcome(
        self, step: Callable[[], object], steps: int, logits_of: Callable[[Tensor], Tensor]
    ) -> Outcome:
        """The first step compiles, so it counts as long as the mean of the others."""
        step()
        start = time.perf_counter()
        for _ in range(steps - 1):
            step()
        seconds = (time.perf_counter() - start) * steps / (steps - 1)

        tokenizer = load_tokenizer("tiktoken", str(self.folder / "bpe.tiktoken"))
        texts = json.loads((self.folder / "held_out.json").read_text())
        ids = [token for text in texts for token in tokenizer.encode_document(text, True, True)]
        rows = torch.tensor(ids).unfold(0, LENGTH + 1, LENGTH)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            logits = logits_of(rows[:, :-1].contiguous())
        return Outcome(F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()).item(), seconds)


def write_corpus(name: str, data: Path, folder: Path) -> None:
    """`web` is OpenWebText. `wiki` is WikiText-2, in articles, with 40 openings held out."""
    folder.mkdir()
    if name == "web":
        held_out = write_texts(data, folder)
    else:
        files = sorted((data / "wikitext2").glob("*.txt"))
        whole = "".join(file.read_text(encoding="utf-8") for file in files)
        articles = re.split(r"\n(?= = [^=].* = \n \n)", whole)
        held_out, texts = [text[:2000] for text in articles[-40:]], articles[:-40]
        # Paragraphs are mixed, since a short run would otherwise meet only a few dozen topics.
        paragraphs = [line for text in texts for line in text.splitlines(True) if line.strip()]
        write_rows(folder / "web.jsonl", [{"text": each} for each in paragraphs])
        (folder / "bpe.tiktoken").write_bytes(train_bpe(texts, VOCABULARY - 256))
    (folder / "held_out.json").write_text(json.dumps(held_out))


def train_ours(task: Task, steps: int, seed: int, overrides: Sequence[str] = ()) -> Outcome:
    with (
        task.config(steps, seed, ["+experiment=fast_lm", *overrides]) as config,
        redirect_stdout(sys.stderr),
        bl.Trainer(config) as trainer,
    ):

        def logits_of(tokens: Tensor) -> Tensor:
            positions = torch.arange(LENGTH).expand_as(tokens)
            return trainer.model(tokens, positions, VocabularyHead.logits)

        return task.outcome(trainer.step, steps, logits_of)


def train_transformers(task: Task, steps: int, seed: int, factors: Factors) -> Outcome:
    """A compiled Llama with as many weights in its blocks, and fused AdamW."""
    settings = (
        f"model.weight_tying=false optim.lr={4e-3 * factors.get('rate', 1)} "
        f"optim.warmup={round(20 * factors.get('warmup', 1))} "
        f"optim.beta1={0.9 * min(1, factors.get('beta1', 1))} "
        "optim.decay_fraction=0.5 optim.lr_min_ratio=0"
    )
    with task.config(steps, seed, settings.split()) as config:
        model = llama_with_our_start(config, torch.device("cpu"))
        step = plain_step(torch.compile(model), config, our_batches(config, steps))
        return task.outcome(step, steps, lambda tokens: model(tokens).logits)


def train_nanochat(task: Task, steps: int, seed: int, factors: Factors) -> Outcome:
    """Its own model and optimizer, from a checkout on `sys.path`, compiled as it compiles them.

    Its schedules and scaling rules stand in a script that cannot be imported, so they are restated.
    """
    with task.config(steps, seed, []) as config:
        batches = enumerate(our_batches(config, steps))
    with redirect_stdout(sys.stderr):
        model, optimizer, decay = _nanochat(task, seed, factors)
    compiled = torch.compile(model, dynamic=False)
    warmup, warmdown = 40 * factors.get("warmup", 1), round(0.65 * steps)

    def step() -> None:
        done, batch = next(batches)
        compiled(batch.tokens.contiguous(), batch.targets.contiguous()).backward()
        decayed = max(0, 1 - (steps - done) / warmdown)
        share = (done + 1) / warmup if done + 1 < warmup else 1 - 0.95 * decayed
        for group in optimizer.param_groups:
            group["lr"] = share * group["initial_lr"]
            if group["kind"] == "muon":
                rising = 0.85 + 0.12 * done / 400
                group["momentum"] = rising if done < 400 else 0.97 - 0.07 * decayed
                group["weight_decay"] = decay * (1 + math.cos(math.pi * done / steps)) / 2
        optimizer.step()
        model.zero_grad(set_to_none=True)

    return task.outcome(step, steps, model)


def _nanochat(task: Task, seed: int, factors: Factors) -> tuple[Any, Any, float]:
    """The model, the optimizer, and Muon's first weight decay."""
    gpt = importlib.import_module("nanochat.gpt")
    torch.manual_seed(seed)
    heads = task.dim // 64
    # "L" is full attention in all layers, as in its own recipe for a CPU.
    model = gpt.GPT(gpt.GPTConfig(LENGTH, VOCABULARY, task.layers, heads, heads, task.dim, "L"))
    model.init_weights()

    for_batch = math.sqrt(task.rows * LENGTH / 2**19)
    weights = task.dim * (12 * task.layers * task.dim + VOCABULARY)
    decay = 0.28 * for_batch * 1.32e9 / (12 * weights) * factors.get("decay", 1)
    usual = {"unembedding_lr": 0.008, "embedding_lr": 0.3, "matrix_lr": 0.02, "scalar_lr": 0.5}
    scale = for_batch * factors.get("rate", 1)
    rates = {name: rate * scale * factors.get(name, 1) for name, rate in usual.items()}
    optimizer = model.setup_optimizer(weight_decay=decay, **rates)
    for group in (each for each in optimizer.param_groups if each["kind"] == "adamw"):
        beta1, beta2 = group["betas"]
        group["betas"] = (beta1 * min(1, factors.get("beta1", 1)), beta2)
    return model, optimizer, decay
