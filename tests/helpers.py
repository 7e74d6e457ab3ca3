import gc
import hashlib
import importlib
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import psutil
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import bytelatent as bl
from bytelatent.models.config import ModelConfig
from bytelatent.models.decoder import Decoder
from bytelatent.system.files import read_rows

ROOT = Path(__file__).parents[1]
# Ranks are forked from a process that has imported these, so that none spends its time on them.
PRELOADED = [
    "bytelatent.run.trainer",
    "bytelatent.config.compose",
    "pytest",
    "torch._dynamo",
    "torch.distributed.pipelining",
    "tests.helpers",
]


def debug_arguments(folder, *overrides):
    return ["+experiment=debug", f"dump_dir='{folder}'", *overrides]


def debug_config(folder, *overrides):
    return bl.load_config(debug_arguments(folder, *overrides))


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def column(folder, name="loss"):
    return [row[name] for row in read_rows(Path(folder, "metrics.jsonl"))]


def saved_steps(folder):
    return sorted(int(path.name) for path in Path(folder, "checkpoints").glob("[0-9]*"))


def digest(folder):
    """Every file's contents, to show that nothing was touched."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()


def random_decoder(**settings):
    """With large weights and uneven norms, under which a wrong convention shows."""
    sizes = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "ffn_dim": 48}
    model = Decoder(ModelConfig(**(sizes | {"vocab_size": 260, "max_seqlen": 64} | settings)))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = 0.25 * torch.randn(parameter.shape, generator=generator)
        parameter.data = noise + ("norm.weight" in name)
    for bias in model.buffers():
        bias.normal_(std=0.1, generator=generator)
    return model.eval()


def as_witness(decoder):
    """The same model in transformers."""
    from scripts.bench.peer import as_transformers

    weights = decoder.state_dict()
    return as_transformers(
        decoder.config, lambda name, _: weights[name], attn_implementation="eager"
    ).eval()


def logits_of(model, tokens, positions=None, **masks):
    if positions is None:
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    return model(tokens, positions, lambda head, hidden: head.logits(hidden), **masks)


def command(app, *arguments, ranks=None):
    launcher = []
    if ranks:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, *launcher, "-m", f"apps.{app}", *map(str, arguments)]


def run_app(app, *arguments, ranks=None, status=0, cwd=ROOT, env=(), stdin=""):
    result = subprocess.run(
        command(app, *arguments, ranks=ranks),
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | dict(env),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == status, result.stdout + result.stderr
    if status == 2:
        assert "Traceback" not in result.stderr
    return result


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != "zombie"
    return False


def wait_until(condition, seconds=120, pause=0.01):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)


def start_ranks(count, folder, function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    job = (count, folder, dict(os.environ), function, arguments)
    processes = [context.Process(target=_rank, args=(rank, *job)) for rank in range(count)]
    for process in processes:
        process.start()
    return processes


def on_ranks(count, function, *arguments):
    """Calls `function` on real ranks, and returns what each returned."""
    with tempfile.TemporaryDirectory() as folder:
        processes = start_ranks(count, Path(folder), function, *arguments)
        try:
            wait_until(
                lambda: (
                    any(p.exitcode for p in processes) or not any(p.is_alive() for p in processes)
                ),
                seconds=500,
            )
            failures = [path.read_text() for path in sorted(Path(folder).glob("failure*"))]
            assert all(process.exitcode == 0 for process in processes), "\n".join(failures)
        finally:
            for process in processes:
                process.kill()
        return [pickle.loads(Path(folder, f"result{rank}").read_bytes()) for rank in range(count)]


def _rank(rank, count, folder, environment, function, arguments):
    gc.freeze()  # A collection would copy every page that this rank shares with its parent.
    os.environ.update(environment)
    try:
        if torch.cuda.is_available():
            torch.cuda.set_device(rank)
        dist.init_process_group(
            "nccl" if torch.cuda.is_available() else "gloo",
            init_method=f"file://{folder}/store",
            rank=rank,
            world_size=count,
            timeout=timedelta(minutes=5),
        )
        (folder / f"result{rank}").write_bytes(pickle.dumps(function(*arguments)))
        dist.barrier()
    except BaseException:
        (folder / f"failure{rank}").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def fit(config):
    bl.Trainer(config).fit()


def losses_and_gradients(config, steps=10, before=lambda model: None):
    """The gradients are the first step's, when all layouts hold exactly the same weights."""
    with bl.Trainer(config) as trainer:
        before(trainer.model)
        rows = [trainer.step()]
        gradients = {name: whole(p.grad) for name, p in trainer.model.named_parameters()}
        rows += [trainer.step() for _ in range(steps - 1)]
    names = [
        "loss",
        "grad_norm",
        *(name for name in rows[0] if name.startswith(("experts/", "mtp/"))),
    ]
    return torch.tensor([[row[name] for name in names] for row in rows]), gradients


def assert_same_training(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=1e-4)
    assert all(gradient.abs().max() > 1e-4 for gradient in expected[1].values())
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=1e-6)


def run_here(app, *arguments):
    """As `python -m` would, without importing torch again. A user's mistake is raised."""
    with patch.object(sys, "argv", [app, *map(str, arguments)]):
        importlib.import_module(f"apps.{app}").main()
