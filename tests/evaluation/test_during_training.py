import math
import os
import re
import signal

import psutil
import pytest
import torch
import torch.nn.functional as F
from filelock import FileLock

import bytelatent as bl
from tests.helpers import (
    debug_config,
    fit,
    on_ranks,
    run_here,
    saved_steps,
    wait_until,
    write_jsonl,
)

HELD_OUT = {"five": ["naïve", "b" * 9, "c d e", "ff", "the end"], "one": ["alone"]}


@pytest.fixture
def sources(tmp_path):
    for name, texts in HELD_OUT.items():
        write_jsonl(tmp_path / f"{name}.jsonl", [f"training text {n}" for n in range(20)])
        write_jsonl(tmp_path / f"{name}.val.jsonl", texts)
    mix = "data.sources={five.jsonl:1,one.jsonl:1}"
    return [f"data.root_dir='{tmp_path}'", mix, "eval.validation.max_steps=null", "steps=2"]


def figures(folder):
    return bl.Run(folder).evals.set_index(["step", "task", "metric"])["value"].to_dict()


def test_validation_counts_each_document_once_on_unequal_ranks(sources, tmp_path):
    on_ranks(2, fit, debug_config(tmp_path / "run", *sources))
    model, found = bl.load(tmp_path / "run"), figures(tmp_path / "run")
    for name, texts in HELD_OUT.items():
        rows = [torch.tensor([1, *(byte + 4 for byte in text.encode()), 2]) for text in texts]
        nats = sum(
            F.cross_entropy(model.logits(r[None, :-1])[0], r[1:], reduction="sum") for r in rows
        )
        size, task = len("".join(texts).encode()), f"validation/{name}.jsonl"
        assert found[2, task, "loss"] == pytest.approx(nats / (size + len(texts)))
        assert found[2, task, "bits_per_byte"] == pytest.approx(nats / size / math.log(2))


def test_a_job_of_two_ranks_scores_as_the_trainer_does_inline(tmp_path):
    settings = ["steps=2", "eval=embedded", "eval.harness.limit=3"]
    fit(debug_config(tmp_path / "inline", *settings, "eval.generator.max_tokens=1"))
    fit(debug_config(tmp_path / "async", *settings, "async_eval_gpus=2"))
    assert len(figures(tmp_path / "inline")) == 7
    assert figures(tmp_path / "async") == pytest.approx(figures(tmp_path / "inline"))
    assert (tmp_path / "async/samples.jsonl").read_text() == (
        tmp_path / "inline/samples.jsonl"
    ).read_text()


def test_training_does_not_wait_and_pruning_does(sources, tmp_path):
    run = tmp_path / "run"
    rules = ["checkpoint.dump={every:1,keep:1}", "checkpoint.eval={every:4,keep:1}", "steps=9"]
    trainer = bl.Trainer(debug_config(run, *sources, *rules, "async_eval_gpus=1"))
    trainer.step()
    with FileLock(run / "logs/.eval-4.lock"):  # which holds up step 4's job
        for _ in range(7):
            trainer.step()
        assert 4 in saved_steps(run)
        assert bl.Run(run).evals.empty
    assert set(trainer.fit().evals["step"]) == {4, 8, 9}
    assert saved_steps(run) == [8, 9]


def test_a_killed_evaluation_harms_nothing_and_is_made_up_on_resume(sources, tmp_path, capsys):
    class Killer(bl.Callback):
        def after_step(self, loop):
            if job := re.search(r"in process (\d+)", capsys.readouterr().out):
                controller = psutil.Process(int(job[1]))
                wait_until(controller.children)
                os.kill(controller.children()[0].pid, signal.SIGKILL)

    config = debug_config(tmp_path / "run", *sources, "async_eval_gpus=1")
    run = bl.Trainer(config, callbacks=[Killer()]).fit()
    assert "The evaluation of step 2 failed" in capsys.readouterr().out
    assert (len(run.metrics), len(run.evals)) == (2, 0)
    assert len(bl.Trainer(config).fit().evals) == 4


def test_a_split_without_a_training_share_scores_a_whole_file_but_does_not_train(
    finished_run, tmp_path
):
    texts = ["Once upon a time", "there was a file", "that nobody trained on."]
    write_jsonl(tmp_path / "whole.jsonl", texts)
    write_jsonl(tmp_path / "witness.jsonl", ["Only its neighbour is scored."])
    write_jsonl(tmp_path / "witness.val.jsonl", texts)
    data = [f"data.root_dir={tmp_path}", "data.sources={whole.jsonl:1,witness.jsonl:1}"]
    data += ["data.split=0,100"]
    run_here("eval", f"model_path={finished_run.path}", f"dump_dir={tmp_path / 'scores'}", *data)
    losses = bl.Run(tmp_path / "scores").evals.query("metric == 'loss'")
    whole, witness = losses["value"]
    assert whole == pytest.approx(witness)
    with pytest.raises(bl.UserError, match="leaves nothing for training"):
        debug_config(tmp_path / "run", *data)
    with pytest.raises(bl.UserError, match="All shares"):
        debug_config(tmp_path / "run", "data.split=0,0")
