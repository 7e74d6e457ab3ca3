"""A run goes on as if nothing had happened: after Ctrl-C, and from a chat model of bytes."""

from itertools import count

import pytest

import bytelatent as bl
from bytelatent.posttrain.sampling import Replica
from bytelatent.posttrain.teacher import Teacher
from bytelatent.posttrain.verdicts import Judge
from tests.helpers import column, fit
from tests.posttrain.runs import tiny

SMALL = "model.n_layers=1 data.global_batch_size=2 steps=3"
SHORT = "objective.rollout.max_new_tokens=4"
RESAMPLING = f"{SHORT} objective.samples=2 objective.resample_rounds=1 objective.entropy_coef=1"


@pytest.mark.parametrize(
    ("experiment", "settings", "owner", "method", "call"),
    [
        ("grpo", f"{RESAMPLING} objective.max_staleness=1", Judge, "__call__", 4),
        ("distill", f"{SHORT} objective.on_policy=1", Replica, "__call__", 2),
        ("distill", "", Teacher, "_read", 2),
    ],
)
def test_a_step_that_is_interrupted_while_it_gets_its_batch_loses_no_rows(
    experiment, settings, owner, method, call, tmp_path, monkeypatch
):
    fit(tiny(experiment, tmp_path / "unbroken", f"{SMALL} {settings}"))
    original, calls = getattr(owner, method), count(1)

    def interrupted_once(*arguments):
        if next(calls) == call:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, method, interrupted_once)
    trainer = bl.Trainer(tiny(experiment, tmp_path / "broken", f"{SMALL} {settings}"))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit()
    trainer.fit()
    for name in ("loss", "examples"):
        assert column(tmp_path / "broken", name) == column(tmp_path / "unbroken", name)


def test_a_model_of_bytes_hands_its_template_to_a_new_run_and_its_resume(base, tmp_path):
    settings = f"init_from={base.parent}/run data.chat_template=null {SHORT} steps=2"
    config = tiny("grpo", tmp_path, f"{settings} data.global_batch_size=2 stop.every_steps=1")
    fit(config)
    fit(config)
    assert column(tmp_path, "step") == [1, 2]
