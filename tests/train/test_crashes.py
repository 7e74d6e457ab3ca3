"""BYTELATENT_KILLS sets the number of kills."""

import os
import random
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

import bytelatent as bl
from tests.helpers import (
    column,
    debug_config,
    fit,
    is_alive,
    on_ranks,
    saved_steps,
    start_ranks,
    wait_until,
    write_jsonl,
)

KILLS = int(os.environ.get("BYTELATENT_KILLS", 6))


def crash(config, rng):
    """Returns whom it killed, and whether a save or a pruning was under way."""
    folder, before = Path(config.dump_dir), len(column(config.dump_dir))
    with tempfile.TemporaryDirectory() as scratch:
        started = start_ranks(2, Path(scratch), fit, config)
        ranks = [psutil.Process(process.pid) for process in started]
        moment = rng.choice(["start", "any", "any", "save", "save"])
        if moment != "start":
            wait_until(lambda: all(rank.children() for rank in ranks))
            wait_until(
                lambda: len(column(folder)) > min(before, max(saved_steps(folder), default=0))
            )
        if moment == "save":
            wait_until(lambda: list(folder.glob("checkpoints/.*.unfinished")), pause=0)
        time.sleep(rng.uniform(0, {"start": 1.5, "any": 0.8, "save": 0.1}[moment]))
        everyone = [*ranks, *(worker for rank in ranks for worker in rank.children())]
        victim = rng.choice(everyone)
        was_saving = bool(list(folder.glob("checkpoints/.*.unfinished")))
        victim.kill()
        # Ranks that have met must notice by themselves. Before that, it is the launcher's job.
        for rank in ranks if everyone == ranks else []:
            with suppress(psutil.NoSuchProcess):
                rank.kill()
        wait_until(lambda: not any(map(is_alive, everyone)), seconds=60)
    return "rank" if victim in ranks else "worker", was_saving


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_equals_an_unbroken_one(tmp_path):
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", [f"{name} {n}, " * n for n in range(1, 60)])
    settings = [f"data.root_dir={tmp_path}", "data.sources={a.jsonl:1,b.jsonl:2}", "eval=none"]
    settings += ["data.sources_after={9:{a.jsonl:3,b.jsonl:1}}", "data.prefetch_size=2"]
    # Rows too long for a pipe to hold many of, so that a dead worker is missed at once.
    settings += [
        "model.n_layers=1",
        "model.dim=16",
        "data.seq_len=512",
        "model.residual_dropout=0.1",
    ]
    settings += [
        "checkpoint.dump={every:2,keep:1}",
        "checkpoint.eval.every=null",
        f"steps={6 * KILLS + 150}",
    ]
    config, rng = debug_config(tmp_path / "run", *settings), random.Random(0)
    kills = [crash(config, rng) for _ in range(KILLS)]
    print(
        {kind: kills.count(kind) for kind in sorted(set(kills))},
        "step",
        len(column(config.dump_dir)),
    )
    on_ranks(2, fit, config)
    on_ranks(2, fit, debug_config(tmp_path / "unbroken", *settings))

    assert column(tmp_path / "run", "step") == list(range(1, config.steps + 1))
    for name in ("loss", "grad_norm", "tokens/a.jsonl"):
        assert column(tmp_path / "run", name) == column(tmp_path / "unbroken", name)
    logits = (bl.load(tmp_path / name).logits([range(260)]) for name in ("run", "unbroken"))
    assert torch.equal(*logits)
    assert os.listdir(tmp_path / "run/checkpoints") == [f"{config.steps:010}"]
