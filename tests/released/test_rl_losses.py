"""RL's configs give the figures that they gave at commit a615aa6.

rl_losses.json is what `figures_of` returned there for each of `CASES`.
"""

import json
from pathlib import Path

import pytest

import bytelatent as bl

CASES = [
    "grpo",
    "grpo objective.average=sequence objective.whiten=false objective.rollout.epochs=2 "
    "objective.entropy_coef=0.01 objective.reward.missing_eos_penalty=0.5",
    "ppo objective.rollout.minibatches=2 objective.rollout.temperature=0.8",
    "online_dpo objective.reward.verifier=true",
]
COLUMNS = ["loss", "grad_norm", "reward", "length", "ended", "entropy", "kl", "clipped", "tied"]


def oddness(prompt, completion, record):
    return sum(map(ord, completion)) % 3


def figures_of(case, folder):
    name, *own = case.split()
    common = "+scale=tiny eval=none async_eval_gpus=null model.n_layers=2 data.global_batch_size=4"
    settings = [f"+experiment={name}", *common.split(), *own, f"dump_dir={folder}"]
    with bl.Trainer(bl.load_config(settings), reward=oddness) as trainer:
        rows = [trainer.step() for _ in range(4)]
    return {name: [row[name] for row in rows] for name in COLUMNS if name in rows[0]}


@pytest.mark.parametrize("case", CASES)
def test_released_rl_configs_give_the_losses_that_they_gave(case, tmp_path):
    expected = json.loads(Path(__file__).with_name("rl_losses.json").read_text())[case]
    actual = figures_of(case, tmp_path)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name] == pytest.approx(expected[name], rel=1e-5, abs=1e-6), name
