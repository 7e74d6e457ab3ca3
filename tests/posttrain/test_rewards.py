"""Several rewards, and those that are slow, broken or stuck."""

import asyncio
import re
import signal
import threading
import time
from functools import partial
from statistics import fmean

import pytest

import bytelatent as bl
from bytelatent.commands.evaluating import evaluate
from bytelatent.config.commands import load_eval_command
from bytelatent.core.built_ins import REWARDS
from bytelatent.objectives.online_config import CallingConfig
from bytelatent.posttrain.calling import Failure, call_all
from bytelatent.system.files import read_rows
from tests.helpers import on_ranks
from tests.posttrain.runs import source, tiny

PLUGIN = """
import asyncio, time
import bytelatent as bl

@bl.register_reward("spread")
def spread(prompt, completion, record, modulus=5):
    return 1 if record.get("is_flat") else sum(map(ord, completion)) % modulus

@bl.register_reward("silent")
async def silent(prompt, completion, record):
    return None

@bl.register_reward("fragile")
def fragile(prompt, completion, record):
    if record.get("fault") == "raises":
        raise OSError("the judge is away")
    if record.get("fault") == "hangs":
        time.sleep(3600)
    return 2

@bl.register_reward("patient")
async def patient(prompt, completion, record):
    await asyncio.sleep(0.01 if record.get("fault") else 3600)
    raise OSError("the judge is away")

@bl.register_reward("meddling")
def meddling(prompt, completion, record):
    prompt.append({"role": "assistant", "content": completion})
    return len(prompt) + record["tests"].pop()
"""


def config_of(folder, settings, records=None, name="grpo"):
    (folder / "plugin.py").write_text(PLUGIN)
    records = records or [{"prompt": f"<i>{number}"} for number in range(4)]
    common = f"plugins=[{folder}/plugin.py] {source(folder, records)} model.n_layers=1 steps=2"
    common += " data.global_batch_size=2 objective.rollout.max_new_tokens=6 data.shuffle=false"
    return tiny(name, folder / "run", f"{common} {settings}")


def first_row(config):
    try:
        with bl.Trainer(config) as trainer:
            return trainer.step()
    except bl.UserError as error:
        return str(error)


def test_rewards_are_weighted_and_each_is_logged_and_reported(tmp_path):
    settings = "objective.reward.functions=[spread,fragile,silent]"
    settings += " objective.reward.weights.fragile=0.25 objective.reward.options.spread.modulus=100"
    run = bl.Trainer(config_of(tmp_path, settings)).fit()
    rows = run.metrics
    assert list(rows["reward"]) == pytest.approx(list(rows["reward/spread"] + 0.5))
    assert set(rows["reward/fragile"]) == {2}
    assert set(rows["abstained/silent"]) == {1}
    assert "reward/silent" not in rows
    shown = read_rows(run.path / "rollouts.jsonl")
    assert [r["rewards"]["spread"] for r in shown] == [
        sum(map(ord, r["text"])) % 100 for r in shown
    ]

    page = bl.Report(run).html
    titles = ["Reward: spread", "Reward: fragile", "Length, mean", "Entropy, nats"]
    for title in (*titles, "Share of tokens clipped"):
        assert f"<figcaption>{title}</figcaption>" in page
    assert re.findall(r"<summary>Step (\d)", page) == ["2", "1"]
    assert "<b>&lt;i&gt;0</b>" in page


@pytest.mark.parametrize("name", ["grpo", "ppo", "online_dpo"])
def test_a_run_goes_on_when_every_reward_abstains(name, tmp_path):
    run = bl.Trainer(config_of(tmp_path, "objective.reward.functions=[silent]", name=name)).fit()
    assert "reward" not in run.metrics
    assert run.metrics["grad_norm"].notna().all()
    assert "reward none" in bl.Report(run).html


def test_a_reward_that_fails_on_one_rank_ends_all_ranks_or_is_counted_on_all(tmp_path):
    configs = []
    for fault in ("raises", "hangs"):
        for on_error in ("stop", "count"):
            (folder := tmp_path / f"{fault}-{on_error}").mkdir()
            settings = "objective.samples=1 objective.reward.functions=[fragile]"
            settings += (
                f" objective.reward.on_error={on_error} objective.reward.timeout_seconds=0.5"
            )
            records = [{"prompt": "a"}, {"prompt": "b", "fault": fault}]
            configs.append(config_of(folder, settings, records, "ppo"))
    for raised, counted, hung, counted_too in on_ranks(2, first_rows, configs):
        assert re.search("fragile raised OSError.*plugin.py, line .*records.jsonl, line 2", raised)
        assert "fragile took longer than timeout_seconds=0.5" in hung
        for row in (counted, counted_too):
            assert (row["failed/fragile"], row["abstained/fragile"], row["reward"]) == (1, 0.5, 2)


def first_rows(configs):
    return list(map(first_row, configs))


def test_the_call_that_failed_is_named_and_not_one_that_was_under_way(tmp_path):
    records = [{"prompt": "a"}, {"prompt": "b", "fault": "raises"}]
    error = first_row(config_of(tmp_path, "objective.reward.functions=[patient]", records))
    assert re.search("patient raised OSError.*records.jsonl, line 2", error)
    error = first_row(config_of(tmp_path, "objective.reward.functions=[silent,fragile]", records))
    assert re.search("fragile raised OSError.*records.jsonl, line 2", error)


def test_a_reward_that_changes_its_arguments_changes_no_other_calls(tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    records = [{"prompt": chat, "tests": [10]}] * 2
    row = first_row(config_of(tmp_path, "objective.reward.functions=[meddling]", records))
    assert row["reward"] == 12
    assert read_rows(tmp_path / "run/rollouts.jsonl")[0]["prompt"] == chat


def test_a_reward_keeps_its_own_alarm():
    """Graders of maths and code bound their time in this way, with a handler that is set once."""

    def give_up(*_):
        raise TimeoutError

    def install():
        signal.signal(signal.SIGALRM, give_up)

    def grade():
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            spins()
        except TimeoutError:
            return 0

    handler = signal.getsignal(signal.SIGALRM)
    try:
        assert call_all([install, grade, grade], CallingConfig()) == [None, 0, 0]
        assert call_all([spins], CallingConfig(timeout_seconds=0.01)) == [Failure.of_timeout(0.01)]
    finally:
        signal.signal(signal.SIGALRM, handler)


def spins():
    while True:
        pass


async def never_ends():
    await asyncio.Event().wait()


async def gives(value):
    return value


@pytest.mark.parametrize(
    ("stuck", "concurrency"),
    [
        (spins, None),
        (partial(re.fullmatch, "(a+)+", "a" * 99 + "b"), None),
        (partial(time.sleep, 3), 2),
        (never_ends, None),
        (never_ends, 1),
    ],
)
def test_a_call_that_is_stuck_times_out_and_the_others_do_not(stuck, concurrency):
    config = CallingConfig(timeout_seconds=0.3, concurrency=concurrency)
    handler = signal.getsignal(signal.SIGALRM)
    outcomes = call_all([stuck, lambda: 1, partial(gives, 2)], config)
    assert outcomes == [Failure.of_timeout(0.3), 1, 2]
    assert signal.getsignal(signal.SIGALRM) is handler


def test_async_calls_work_again_after_one_has_blocked_their_loop():
    release = threading.Event()

    async def blocks():
        release.wait()

    config = CallingConfig(timeout_seconds=0.3, concurrency=1)
    assert call_all([blocks, partial(gives, 2)], config) == [Failure.of_timeout(0.3), 2]
    release.set()


def test_slow_calls_overlap():
    """None of them returns until all have begun."""
    config = CallingConfig(timeout_seconds=30, concurrency=3)
    assert sorted(call_all([threading.Barrier(3).wait] * 3, config)) == [0, 1, 2]
    config = CallingConfig(timeout_seconds=30)
    assert sorted(call_all([asyncio.Barrier(3).wait] * 3, config)) == [0, 1, 2]


@pytest.mark.parametrize(("rounds", "rows", "dropped"), [(5, [1, 4], 4), (1, [0, 1], 2)])
def test_resampling_replaces_groups_that_tie(rounds, rows, dropped, tmp_path):
    records = [{"prompt": str(n), "is_flat": n not in (1, 4, 5)} for n in range(8)]
    settings = (
        "objective=dapo objective.reward.functions=[spread] objective.reward.overlong_share=1"
    )
    config = config_of(tmp_path, f"{settings} objective.resample_rounds={rounds}", records)
    with bl.Trainer(config) as trainer:
        row = trainer.step()
    samples = trainer._loop.source.samples
    assert [sample.number // 8 for sample in samples[::8]] == rows
    assert (row["dropped_groups"], row["examples"]) == (dropped, dropped + 2)
    assert row["reward"] != fmean(sample.reward for sample in samples)


def test_a_stored_run_is_validated_by_its_rewards_only_if_their_file_is_named(tmp_path):
    source(tmp_path, [{"prompt": "held out"}], "records.val.jsonl")
    settings = "objective.reward.functions=[spread,fragile] eval.validation.max_steps=1"
    run = bl.Trainer(config_of(tmp_path, settings)).fit()
    assert {"reward", "reward/spread", "reward/fragile"} <= set(run.evals["metric"])
    REWARDS.own.clear()
    arguments = [f"model_path={run.path}", f"dump_dir={tmp_path}/scores"]
    with pytest.raises(bl.UserError):
        evaluate(load_eval_command(arguments))
    evaluate(load_eval_command([*arguments, f"plugins=[{tmp_path}/plugin.py]"]))
    assert list(bl.Run(tmp_path / "scores").evals["value"]) == list(run.evals["value"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("reward.functions=[spred]", "Did you mean spread"),
        ("reward.functions=[spread,spread]", "lists spread twice"),
        ("reward.functions=[verifier]", "has a key of its own"),
        ("reward={functions:[spread],weights:{sprad:2}}", "Did you mean spread"),
        ("reward={functions:[spread],options:{spread:{base:2}}}", "does not fit spread"),
        ("environment.name=shell", "no environment is registered as shell"),
        ("environment.max_turns=2", "needs objective.environment.name"),
        ("loss=cispo objective.clip_high=0.28", "objective.clip_high=null"),
        ("ratio_cap=2", "needs objective.loss=cispo"),
        ("importance_sampling.max=2", "need objective.importance_sampling.mode"),
    ],
)
def test_a_wrong_setting_is_named(settings, message, tmp_path):
    with pytest.raises(bl.UserError, match=message):
        bl.Trainer(config_of(tmp_path, f"objective.{settings}"))
