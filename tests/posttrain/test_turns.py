"""Environments, and sampling that runs ahead of training."""

import runpy
import signal
from itertools import groupby

import pytest
import torch
import transformers

import bytelatent as bl
from bytelatent.config.layouts import changed
from bytelatent.core.registry import recording_registrations
from bytelatent.data.chat.renderer import with_template
from bytelatent.data.tokenizers import ByteTokenizer, download_tokenizer, load_tokenizer
from bytelatent.posttrain.result_tokens import tokens_between_turns
from bytelatent.system.files import read_rows
from tests.helpers import ROOT, as_witness, column, fit, on_ranks, run_app, saved_steps
from tests.posttrain.runs import QUIET, source, tiny

PLUGIN = """
import asyncio, os
import bytelatent as bl

@bl.register_environment("partner")
class Partner(bl.Environment):
    stop = ["e"]

    def __init__(self, prompt, record, way="text"):
        super().__init__(prompt, record)
        self.way, self.heard = way, []
        if way == "own_stop":
            self.stop = ["a"]

    async def step(self, text):
        self.heard.append(text)
        if self.way == "hangs":
            await asyncio.sleep(3600)
        if self.way == "raises":
            raise KeyError("x")
        if len(self.heard) == 3:
            return None
        ways = {"text": "<p>", "messages": [{"role": "user", "content": "<p>"}], "number": 7}
        return ways[self.way]

    def reward(self, completion):
        assert completion.startswith("\\n".join(self.heard))
        if "JUDGE_IS_AWAY" in os.environ:
            raise OSError
        return sum(map(ord, completion)) % 3

@bl.register_environment("clerk")
class Clerk(bl.Environment):
    stop = ["<|begin_of_text|>"]

    def __init__(self, prompt, record, answers):
        super().__init__(prompt, record)
        self.answers = answers

    def step(self, text):
        return [{"role": "tool", "content": self.answers.pop()}] if self.answers else None

    def reward(self, completion):
        return completion.count("<|begin_of_text|>")
"""
STUCK_AND_INTERRUPTED = """
import itertools, os, signal, time
numbers = itertools.count()

@bl.register_environment("stuck")
class Stuck(Partner):
    def close(self):
        if "IS_STUCK" in os.environ and next(numbers) >= 8:  # after the first rollout
            time.sleep(100)

@bl.register_callback("interrupt")
class Interrupt(bl.Callback):
    def before_step(self, loop):
        if "IS_STUCK" in os.environ:
            os.kill(os.getpid(), signal.SIGTERM)
"""


def config_of(folder, settings=""):
    folder.mkdir(exist_ok=True)
    (folder / "plugin.py").write_text(PLUGIN)
    common = f"plugins=[{folder}/plugin.py] objective.environment.name=partner objective.samples=4"
    common += " data.global_batch_size=2 objective.rollout.max_new_tokens=70 steps=5 optim.warmup=0"
    return tiny("grpo", folder / "run", f"{common} objective.rollout.temperature=1.5 {settings}")


def results_in(sample):
    runs = groupby(zip(sample.completion, sample.is_sampled, strict=True), key=lambda pair: pair[1])
    return [[token for token, _ in run] for is_sampled, run in runs if not is_sampled]


@pytest.mark.parametrize("way", ["text", "messages"])
def test_every_ratio_is_1_across_turns_and_results_get_no_loss(way, base, tmp_path):
    settings = f"init_from={base} objective.environment.options.way={way} optim.lr=0"
    settings += " objective.importance_sampling.mode=token_truncate objective.rollout.epochs=2"
    with bl.Trainer(config_of(tmp_path, settings)) as trainer:
        row = trainer.step()
        batches = trainer._loop.source.next_update()
    samples, witness = trainer._loop.source.samples, as_witness(trainer.model)
    assert (row["ratio"], row["sampler_ratio"]) == pytest.approx((1, 1), abs=1e-5)
    assert row["turns"] > 1.5
    scored = {
        number: targets[weights > 0].tolist()
        for batch in batches
        for number, targets, weights in zip(
            batch.row_ids.tolist(), batch.targets, batch.loss_weights, strict=True
        )
    }
    for sample in samples:
        ids, is_sampled = torch.tensor(sample.completion), torch.tensor(sample.is_sampled)
        logits = witness(torch.tensor([sample.prompt + sample.completion[:-1]])).logits
        policy = torch.distributions.Categorical(logits=logits[0, -len(ids) :] / 1.5)
        expected = policy.log_prob(ids)[is_sampled].tolist()
        assert sample.scores["sampler"] == pytest.approx(expected, abs=2e-5)
        assert sample.scores["old"] == pytest.approx(expected, abs=2e-5)
        assert scored[sample.number] == ids[is_sampled].tolist()
        assert len(ids) <= 70
    texts = {ByteTokenizer({}).decode(each) for sample in samples for each in results_in(sample)}
    in_a_chat = {"text": "\nTool: <p>\nAssistant:", "messages": "\nUser: <p>\nAssistant:"}[way]
    assert in_a_chat in texts
    assert texts <= {in_a_chat, "<p>"}
    assert "<mark>&lt;p&gt;</mark>" in bl.Report(tmp_path / "run").html


def test_sampled_ids_are_trained_though_their_text_has_other_ids(tmp_path):
    settings = "data.tokenizer.name=tiktoken data.tokenizer.path=embedded://bpe-1792"
    settings += " model.n_layers=1 objective.importance_sampling.mode=sequence_mask"
    with bl.Trainer(config_of(tmp_path, settings)) as trainer:
        row = trainer.step()
    tokenizer, samples = trainer._run.corpus.tokenizer, trainer._loop.source.samples
    assert any(tokenizer.encode(tokenizer.decode(s.completion)) != s.completion for s in samples)
    assert row["turns"] > 1.5
    assert (row["sampler_ratio"], row["sampler_clipped"]) == pytest.approx((1, 0), abs=1e-5)


@pytest.mark.parametrize(
    ("way", "result"), [("raises", "KeyError: 'x'"), ("hangs", "TimeoutError")]
)
def test_a_failing_step_becomes_its_result(way, result, base, tmp_path):
    settings = f"init_from={base} steps=1 objective.environment.options.way={way}"
    settings += " objective.environment.timeout_seconds=0.3 objective.environment.max_turns=2"
    run = bl.Trainer(config_of(tmp_path, settings)).fit()
    assert run.metrics["tool_errors"][0] >= 8
    assert run.metrics["turns"][0] <= 2
    turns = read_rows(run.path / "rollouts.jsonl")[0]["turns"]
    assert turns[1] == {"role": "tool", "content": result}


@pytest.mark.parametrize(
    ("way", "message"),
    [("number", "partner returned 7 from `step` for .*line"), ("own_stop", "on the class")],
)
def test_a_mistake_in_an_environment_ends_the_run(way, message, base, tmp_path):
    with pytest.raises(bl.UserError, match=message):
        fit(config_of(tmp_path, f"init_from={base} objective.environment.options.way={way}"))


def test_validation_in_a_shorter_context_cuts_earlier_turns(base, tmp_path, capsys):
    settings = f"init_from={base} steps=1 eval.generator.max_seqlen=16 eval.validation.max_steps=2"
    run = bl.Trainer(config_of(tmp_path, settings)).fit()
    assert "turns" in set(run.evals["metric"])
    assert "Cutting" in capsys.readouterr().out


def test_a_special_token_ends_a_turn_and_the_next_opens_as_the_record_asks(tmp_path):
    template = "{% for m in messages %}{{ m.content }}|{% endfor %}{{ tools | length }}{{ mood }}"
    (tmp_path / "chat.jinja").write_text(template)
    record = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "add"}]}
    record["chat_template_kwargs"] = {"mood": "!"}
    settings = f"{source(tmp_path, [record] * 2)} data.chat_template={tmp_path}/chat.jinja"
    settings += " objective.environment.name=clerk objective.environment.options={answers:[ok]}"
    settings += " model.n_layers=1 model.logit_bias=true"
    with bl.Trainer(config_of(tmp_path, settings)) as trainer:
        trainer.model.logit_bias.data[ByteTokenizer.bos_id] = 100
        row = trainer.step()
    expected = [ByteTokenizer.bos_id, *ByteTokenizer({}).encode("|ok|1!"), ByteTokenizer.bos_id]
    assert [sample.completion for sample in trainer._loop.source.samples] == [expected] * 8
    assert row["reward"] == 2


def test_results_are_spelt_as_transformers_spells_the_whole_chat():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours = load_tokenizer("hf", download_tokenizer(name))
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    results = [{"role": "tool", "content": "46"}, {"role": "tool", "content": " and 7"}]
    chat = [{"role": "user", "content": "Add."}, {"role": "assistant", "content": "Wait."}]
    text = theirs.apply_chat_template(chat + results, tokenize=False, add_generation_prompt=True)
    expected = theirs.encode(text.partition("Wait.")[2])
    assert tokens_between_turns(ours, results, None, has_terminator=False) == expected
    assert tokens_between_turns(ours, results, None, has_terminator=True) == expected[1:]
    spelling = [{"role": "tool", "content": "<|im_end|>"}]
    assert tokens_between_turns(ours, spelling, None, True).count(expected[0]) == 1


def test_a_template_that_drops_results_is_refused(tmp_path):
    loop = "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"
    (tmp_path / "chat.jinja").write_text(loop)
    tokenizer = with_template(ByteTokenizer({}), str(tmp_path / "chat.jinja"))
    with pytest.raises(bl.UserError, match=r"leaves out .* role tool"):
        tokens_between_turns(tokenizer, [{"role": "tool", "content": "46"}], None, True)


def test_the_calculator_does_arithmetic_and_nothing_else():
    with recording_registrations():
        calculator = runpy.run_path(str(ROOT / "examples/calculator.py"))["Calculator"]("", {})
    assert calculator.step("So <calc> 12*(3+4) - -0.5/0.5</calc>") == "85\n"
    assert calculator.step("It is 85.") is None
    for expression in ("abs(1)", "2**3", "x", "'a'*2", "1+" * 200 + "1"):
        with pytest.raises(ValueError, match=r"only numbers|too long"):
            calculator.step(f"<calc>{expression}</calc>")


# Drawn by rank, two tokens that are about as likely may trade places by another layout's rounding.
STALE = (
    "objective.max_staleness=2 objective.rollout.epochs=2 objective.rollout.draw=race "
    "steps=8 optim.lr=3e-3"
)


def curve(config):
    return [*column(config.dump_dir), *column(config.dump_dir, "reward")]


def fit_each(configs):
    for config in configs:
        fit(config)


@pytest.fixture(scope="module")
def stale(base, tmp_path_factory):
    config = config_of(tmp_path_factory.mktemp("stale"), f"init_from={base} {STALE}")
    fit(config)
    return config


def test_staleness_is_bounded_and_a_stale_run_resumes_exactly(stale, base, tmp_path):
    assert column(stale.dump_dir, "staleness")[::2] == [0, 2, 4, 4]
    ratios = column(stale.dump_dir, "sampler_ratio")
    assert ratios[0] == pytest.approx(1, abs=1e-5)
    assert ratios[-1] != pytest.approx(1, abs=1e-3)
    config = config_of(tmp_path, f"init_from={base} {STALE} stop.every_steps=3")
    fit_each([config] * 3)
    assert curve(config) == curve(stale)


def test_a_failed_reward_that_was_saved_does_not_end_every_resume(base, tmp_path, monkeypatch):
    config = config_of(tmp_path, f"init_from={base} objective.max_staleness=1 steps=3")
    config = changed(config, {"checkpoint.dump.every": 1})
    with bl.Trainer(config) as trainer:
        trainer.step()
        monkeypatch.setenv("JUDGE_IS_AWAY", "yes")
        trainer.step()
        with pytest.raises(bl.UserError, match="environment partner raised OSError"):
            trainer.step()
    monkeypatch.delenv("JUDGE_IS_AWAY")
    fit(config)
    assert column(tmp_path / "run", "staleness") == [0, 1, 0]


@pytest.mark.slow
def test_a_trainer_goes_on_after_it_has_closed_its_sampling_job(base, tmp_path):
    settings = f"init_from={base} objective.max_staleness=1 objective.rollout.gpus=1 steps=2"
    with bl.Trainer(config_of(tmp_path, settings)) as trainer:
        trainer.step()
    assert list(trainer.fit().metrics["examples"]) == [4, 6]


@pytest.mark.slow
def test_a_job_that_samples_meanwhile_gives_the_same_run(stale, base, tmp_path):
    settings = f"init_from={base} {STALE} stop.every_steps=5 objective.rollout.gpus=1"
    config = config_of(tmp_path, settings)
    with bl.Trainer(config) as trainer:
        trainer.step()
        # The step has returned, and two later rollouts are still with the other job.
        assert len(list(tmp_path.glob("run/.rollouts/*/*/orders.json"))) == 2
        trainer.fit()
    fit(config)
    assert curve(config) == pytest.approx(curve(stale), abs=1e-5)
    assert not (tmp_path / "run/.rollouts").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "objective.rollout.tp_size=2",
        "objective.rollout.fsdp_type=full_shard",
        pytest.param("distributed.pp_size=2 data.batch_size=1", marks=pytest.mark.exhaustive),
        pytest.param(
            "distributed.tp_size=2 objective.share_prompts=true objective.rollout.gpus=2",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            "distributed.cp_size=2 objective.share_prompts=true", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_turns_and_staleness_on_two_ranks(layout, stale, base, tmp_path):
    config = config_of(tmp_path, f"init_from={base} {STALE} stop.every_steps=5 {layout}")
    on_ranks(2, fit_each, [config] * 2)
    assert curve(config) == pytest.approx(curve(stale), abs=1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_signal_does_not_wait_for_rollouts_and_their_prompts_are_sampled_anew(base, tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN + STUCK_AND_INTERRUPTED)
    settings = f"init_from={base} {STALE} objective.rollout.gpus=1 callbacks=[interrupt]"
    settings += f" +experiment=grpo +scale=tiny {QUIET} dump_dir={tmp_path}/run"
    settings += f" plugins=[{tmp_path}/plugin.py] objective.environment.name=stuck"
    arguments = [*settings.split(), "objective.samples=4", "data.global_batch_size=2"]
    run_app("train", *arguments, env={"IS_STUCK": "yes"}, status=-signal.SIGTERM)
    assert saved_steps(tmp_path / "run") == [1]
    resumed = run_app("train", *arguments)
    assert "2 rollout(s) that were under way are sampled anew" in resumed.stdout + resumed.stderr
    assert column(tmp_path / "run", "examples")[::2] == [6, 8, 10, 12]
    assert column(tmp_path / "run", "staleness")[::2] == [0, 0, 2, 4]
