import math

import pytest
import torch

import bytelatent as bl
from bytelatent.config.budgets import read_count
from bytelatent.optim.config import OptimConfig
from bytelatent.optim.schedule import learning_rate
from tests.helpers import ROOT, column, debug_config, fit
from tests.studies.conftest import BRIEFLY

STEPS, WARMUP, FLOOR = 200, 10, 0.1


def inv_sqrt(s, exp_factor=0.5):
    return max((WARMUP / s) ** exp_factor, FLOOR)


def cosine(s, cycle_length=1, cosine_theta=1):
    u, sign = (s - WARMUP) / (STEPS - WARMUP), (-1) ** math.floor(s / (STEPS * cycle_length))
    return FLOOR + (1 - FLOOR) * (1 + sign * math.cos(math.pi * u**cosine_theta / cycle_length)) / 2


def lingua_wsd(s, cycle_length=1, decay_fraction=0.1):
    cycle = math.floor(STEPS * cycle_length)
    end = cycle * (s // cycle + 1)
    n = math.floor(end * decay_fraction)
    p = max(0, (s - end + n) / n)
    return 1 / (1 - p + p / FLOOR)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (inv_sqrt, {}),
        (inv_sqrt, {"exp_factor": 1.5}),
        (cosine, {}),
        (cosine, {"cycle_length": 0.25}),
        (cosine, {"cycle_length": 0.4, "cosine_theta": 2}),
        (cosine, {"cycle_length": 2}),
        (lingua_wsd, {}),
        (lingua_wsd, {"cycle_length": 0.3, "decay_fraction": 0.2}),
        (lingua_wsd, {"cycle_length": 0.1, "decay_fraction": 0.6}),
    ],
)
@pytest.mark.parametrize("start", [0, 70])
def test_a_schedule_equals_its_formula_at_every_step(formula, options, start):
    config = OptimConfig(
        scheduler=formula.__name__, lr=2, warmup=WARMUP, schedule_start=start, **options
    )
    expected = [2 * (s / WARMUP if s < WARMUP else formula(s, **options)) for s in range(STEPS)]
    rates = [learning_rate(config, start + s, start + STEPS) for s in range(STEPS)]
    assert rates == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    "optimizer",
    [
        ["optim.weight_decay_schedule.shape=linear"],
        ["optim.weight_decay_schedule.shape=cosine", "optim.name=muon"],
        ["optim.name=lion", f"plugins=['{ROOT}/examples/lion.py']"],
    ],
)
def test_the_weight_decay_follows_the_rows_as_in_megatron(optimizer, tmp_path):
    class NoGradient(bl.Objective):
        weights = {"nothing": 1.0}  # noqa: RUF012

        def counts(self, batch):
            return {"nothing": 1}

        def sums(self, batch, head, hidden):
            return {"nothing": 0 * hidden.sum()}

    config = debug_config(
        tmp_path,
        *BRIEFLY,
        *(
            "steps=5",
            "data.ramp_up={rows:4,steps:2}",
            "optim.weight_decay_schedule={start:0.5,end:3}",
        ),
        *("optim={scheduler:constant,warmup:0,lr:0.1,weight_decay:0.2}", *optimizer),
    )
    with bl.Trainer(config, objective=NoGradient()) as trainer:
        weight = trainer.model.get_parameter("layers.0.attention.query.weight")
        for rows_before in (0, 4, 8, 16, 24):
            u = rows_before / 32
            moved = (1 - math.cos(math.pi * u)) / 2 if "cosine" in optimizer[0] else u
            expected = weight.detach() * (1 - 0.1 * 0.2 * (0.5 + 2.5 * moved))
            trainer.step()
            torch.testing.assert_close(weight.detach(), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("written", "count"),
    [
        *[("20B", 2 * 10**10), ("1.5t", 15 * 10**11), ("300 M", 3 * 10**8), (2e9, 2 * 10**9)],
        *[
            ("1_000", 1000),
            ("4.1k", 4100),
            ("0", None),
            ("1.5", None),
            ("20GB", None),
            (True, None),
        ],
    ],
)
def test_counts_are_read_as_people_write_them(written, count):
    assert read_count(written) == count


def test_a_budget_gives_the_fewest_steps_that_reach_it(tmp_path, parent):
    def steps(*overrides):
        return debug_config(tmp_path, *overrides).steps

    assert [steps(f"tokens={n}") for n in ("5120", "5121", "20B")] == [10, 11, 39_062_500]
    assert steps("tokens=5120", "data.ramp_up={rows:4,steps:4}") == 12
    assert steps("tokens=5120", "data.global_batch_size=null", "launcher.gpus_per_node=4") == 10
    parameters = bl.Report(parent).table["parameters"].item()
    assert debug_config(tmp_path, "tokens=2.5x").tokens == math.ceil(2.5 * parameters)
    assert steps(f"flops={column(parent, 'flops')[-1]}") == 12
    assert bl.load_config(["+experiment=large_lm", "+scale=tiny", "tokens=2048"]).steps == 2


def test_fast_lms_rates_follow_a_budget_as_they_follow_its_steps():
    by_tokens = bl.load_config(["+experiment=fast_lm", "tokens=3M"])
    rows = f"data.global_batch_size={by_tokens.data.global_batch_size}"
    by_steps = bl.load_config(["+experiment=fast_lm", f"steps={by_tokens.steps}", rows])
    assert by_tokens.optim == by_steps.optim
    assert (by_tokens.steps, by_tokens.data.global_batch_size * by_tokens.data.seq_len) == (
        1465,
        2048,
    )


def test_a_run_in_tokens_resumes_and_a_branch_counts_on_from_its_parent(tmp_path, parent):
    settings = (*BRIEFLY, "tokens=2k", "stop.every_steps=2")
    for _ in range(3):
        fit(debug_config(tmp_path / "a", *settings))
    assert column(tmp_path / "a", "tokens") == [512, 1024, 1536, 2048]
    branch = [f"branch_from={parent}", f"dump_dir={tmp_path}/b", "data.global_batch_size=16"]
    assert bl.load_config([*branch, "tokens=8192"]).steps == 14


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("tokens=lots", "Write it as 20B"),
        ("tokens=0x", "tokens"),
        ("tokens=1M steps=5", "Give one of the two"),
        ("flops=-1", "above 0"),
        ("tokens=1M objective=sft", "for objective=next_token"),
        ("optim.scheduler=inv_sqrt optim.warmup=0", "Set optim.warmup above 0"),
        ("optim.scheduler=lingua_wsd optim.lr_min_ratio=0", "never reaches 0"),
        ("optim.scheduler=wsd optim.cycle_length=0.5", "does nothing under wsd"),
        ("optim.schedule_start=20", "before the last step"),
    ],
)
def test_mistakes_are_named(overrides, message, tmp_path):
    with pytest.raises(bl.UserError, match=message):
        debug_config(tmp_path, *overrides.split())


def test_flops_that_are_given_as_tokens_are_refused():
    with pytest.raises(bl.UserError, match="For compute, give flops"):
        bl.load_config(["tokens=1e21"])
