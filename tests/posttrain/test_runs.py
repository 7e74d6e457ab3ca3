"""Layouts, resumes, rewards and validation of whole runs."""

import math
import shutil

import pytest

import bytelatent as bl
from bytelatent.commands.evaluating import evaluate
from bytelatent.config.commands import load_eval_command
from bytelatent.data.examples.numbers import final_number
from bytelatent.system.files import read_rows
from tests.helpers import column, fit, on_ranks
from tests.parallel.layouts import spelt
from tests.posttrain.runs import source, tiny

OFFLINE = ["sft", "dpo", "dpo objective.cache_reference=false", "simpo", "orm", "prm"]
OFFLINE += ["sft lora.rank=2 lora.quantize=nf4 lora.block_size=16 lora.trained=[norm]"]
ONLINE = ["grpo objective.samples=4", "ppo objective.rollout.minibatches=2", "online_dpo"]
ODDNESS = "def oddness(prompt, completion, record):\n    return sum(map(ord, completion)) % 3\n"


def config_of(case, base, folder, settings=""):
    name, _, own = case.partition(" ")
    if case in ONLINE:
        (base.parent / "reward.py").write_text(ODDNESS)
        own += f" objective.reward.function={base.parent}/reward.py:oddness"
        own += " objective.rollout.max_new_tokens=9 objective.rollout.epochs=2"
    common = f"init_from={base} steps=5 data.batch_size=4 eval.validation.max_steps=3"
    return tiny(name, folder / str(abs(hash(case))), f"{common} {own}", *spelt(settings))


def figures(config):
    run = bl.Run(config.dump_dir)
    return [*run.metrics["loss"], *run.metrics["grad_norm"], *run.evals["value"]]


def fit_each(configs):
    for config in configs:
        fit(config)


@pytest.fixture(scope="module")
def alone(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    configs = {case: config_of(case, base, folder) for case in OFFLINE + ONLINE}
    fit_each(configs.values())
    return configs


@pytest.mark.parametrize("case", OFFLINE + ONLINE)
def test_a_resume_is_exact_also_within_a_rollout(case, base, alone, tmp_path):
    config = config_of(case, base, tmp_path, "stop.every_steps=3")
    fit_each([config, config])
    assert figures(config) == figures(alone[case])
    assert len(set(column(config.dump_dir))) > 2


@pytest.mark.parametrize(
    "layout",
    ["dp_replicate=1", "tp_size=2", "pp_size=2", pytest.param("cp_size=2", marks=pytest.mark.slow)],
)
def test_each_layout_gives_the_same_losses(layout, base, alone, tmp_path, monkeypatch):
    monkeypatch.setenv("BYTELATENT_CACHE", str(tmp_path))  # or the reference's scores are known
    configs = [config_of(case, base, tmp_path, layout) for case in OFFLINE]
    on_ranks(2, fit_each, configs)
    for case, config in zip(OFFLINE, configs, strict=True):
        assert figures(config) == pytest.approx(figures(alone[case]), rel=1e-4, abs=1e-4), case


@pytest.mark.parametrize(
    "layout",
    [
        "objective.rollout.fsdp_type=full_shard",
        pytest.param("pp_size=2 objective.rollout.tp_size=2", marks=pytest.mark.slow),
        pytest.param("tp_size=2 objective.rollout.gpus=2", marks=pytest.mark.slow),
    ],
)
def test_rl_runs_and_resumes_on_two_ranks(layout, base, alone, tmp_path):
    """Rounding could change a sample, though with these seeds it does not."""
    configs = [config_of(case, base, tmp_path, f"{layout} stop.every_steps=3") for case in ONLINE]
    on_ranks(2, fit_each, configs * 2)
    for case, config in zip(ONLINE, configs, strict=True):
        assert figures(config) == pytest.approx(figures(alone[case]), rel=1e-3, abs=1e-4), case


def test_dpo_starts_at_ln_2_and_keeps_its_reference_when_that_run_moves_on(alone, base, tmp_path):
    assert column(alone["dpo"].dump_dir)[0] == pytest.approx(math.log(2), abs=1e-6)
    first = tiny("sft", tmp_path / "sft", f"init_from={base} stop.every_steps=2")
    fit(first)
    settings = f"init_from={tmp_path}/sft objective.cache_reference=false steps=4"
    fit(tiny("dpo", tmp_path / "unbroken", settings))
    stopped = tiny("dpo", tmp_path / "stopped", f"{settings} stop.every_steps=2")
    fit_each([stopped, first, stopped])
    assert column(tmp_path / "stopped") == column(tmp_path / "unbroken")
    shutil.rmtree(tmp_path / "sft/checkpoints/0000000002")
    with pytest.raises(bl.UserError, match=r"needs the weights that .*0000000002"):
        bl.Trainer(stopped)


def test_qlora_is_its_own_reference_at_first_also_with_a_loaded_adapter(base, tmp_path):
    settings = f"init_from={base} lora.rank=2 lora.quantize=nf4 lora.block_size=16"
    fit(tiny("sft", tmp_path / "sft", f"{settings} optim.lr=1e-2"))
    settings += f" lora.load={tmp_path}/sft steps=1 optim.lr=0 eval.validation.max_steps=4"
    run = bl.Trainer(tiny("dpo", tmp_path / "dpo", settings)).fit()
    losses = [*run.metrics["loss"], *run.evals.query("metric == 'loss'")["value"]]
    assert losses == pytest.approx([math.log(2)] * 2, abs=1e-5)


def test_cached_reference_scores_are_shared_by_other_runs(alone, base, tmp_path, capsys):
    fit(config_of("dpo", base, tmp_path, "objective.beta=0.5"))
    assert "Scoring" not in capsys.readouterr().out


@pytest.mark.parametrize("case", ["dpo", "orm"])
def test_the_eval_command_validates_as_the_run_did(case, alone, tmp_path):
    evaluate(load_eval_command([f"model_path={alone[case].dump_dir}", f"dump_dir={tmp_path}"]))
    assert bl.Run(tmp_path).evals.equals(bl.Run(alone[case].dump_dir).evals)


def test_the_eval_command_runs_no_code_that_a_checkpoint_names(alone, tmp_path):
    arguments = [f"model_path={alone['online_dpo'].dump_dir}", f"dump_dir={tmp_path}"]
    with pytest.raises(bl.UserError, match="nothing to evaluate"):
        evaluate(load_eval_command(arguments))


def test_a_reward_model_rewards_rollouts_and_cannot_generate(alone, base, tmp_path):
    judge = alone["orm"].dump_dir
    settings = f"objective.reward.model={judge} init_from={base} steps=1"
    fit(tiny("grpo", tmp_path, settings))
    rows, model = read_rows(tmp_path / "rollouts.jsonl"), bl.load(judge)
    expected = model.rewards([row["prompt"] for row in rows], [row["text"] for row in rows])
    assert [row["reward"] for row in rows] == pytest.approx(expected, abs=1e-6)
    with pytest.raises(bl.UserError, match="reward model"):
        model.generate(["a"])


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda *_: math.nan, "returned nan for .*records.jsonl, line 1"),
        (lambda *_: None, "returned None"),
        (lambda prompt, text, record: record["absent"], "raised KeyError.*records.jsonl, line 1"),
        (lambda *_: [1, 2], "returned .1, 2."),
        (None, "records.jsonl, line 1: the verifier needs one number"),
    ],
)
def test_a_failing_reward_names_its_example(reward, message, tmp_path):
    data = source(tmp_path, [{"prompt": "a", "answer": "1 or 2"}])
    with pytest.raises(bl.UserError, match=message):
        bl.Trainer(tiny("grpo", tmp_path / "run", data), reward=reward).fit()


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 and 4 make 7.", 7),
        ("so 5-2\n#### -1,250.50 dollars, 3 of them", -1250.5),
        (r"\boxed{12} in 2020", 12),
        ("<answer>8.0</answer>", 8),
        ("from 10-20", 20),
        ("none", None),
        ("1/2", 0.5),
        (r"\boxed{-\frac{3}{4}}", -0.75),
        ("-$1{,}000", -1000),
        ("25e-2", 0.25),
        ("1/0", None),
    ],
)
def test_the_verifier_finds_the_final_number(text, number):
    assert final_number(text) == number


def test_a_run_in_epochs_is_known_to_be_finished(tmp_path):
    config = tiny("sft", tmp_path, "epochs=1")
    assert len(bl.Trainer(config).fit().metrics) == 3
    job = bl.launch(config)
    assert (job.id, job.state) == (None, "COMPLETED")


@pytest.mark.slow
def test_compiled_blocks_take_rows_of_any_length(tmp_path):
    records = [
        {"prompt": "p" * 9 * n, "chosen": "c" * 7 * n, "rejected": "r"} for n in range(1, 25)
    ]
    settings = f"{source(tmp_path, records)} data.tokenizer.name=bytes data.seq_len=512 steps=3"
    settings += " lora.rank=2 objective.cache_reference=false"
    fit(tiny("dpo", tmp_path / "eager", settings))
    fit(tiny("dpo", tmp_path / "compiled", f"{settings} distributed.compile=true"))
    assert column(tmp_path / "compiled") == pytest.approx(column(tmp_path / "eager"), abs=1e-4)
