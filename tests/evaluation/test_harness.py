import json

import lm_eval
import pytest
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import bytelatent as bl
from bytelatent.data.tokenizers import load_tokenizer
from bytelatent.evaluation.config import EvalConfig
from bytelatent.evaluation.harness import HarnessModel, encode_pair, run_harness
from bytelatent.evaluation.task_files import task_folders
from bytelatent.evaluation.tasks import TaskLoader
from bytelatent.generation.text_model import TextModel
from bytelatent.parallel.world import World
from scripts.bench.scoring import requests_of
from tests.helpers import as_witness, random_decoder

GPT2 = "openai-community/gpt2"
CPU = World(torch.device("cpu"))


@pytest.fixture(scope="module")
def model():
    return TextModel(
        random_decoder(vocab_size=50257), load_tokenizer("hf", GPT2), False, 50256, 256
    )


@pytest.fixture(scope="module")
def witness(model):
    llama = as_witness(model.decoder)
    return HFLM(llama.eval(), tokenizer=transformers.AutoTokenizer.from_pretrained(GPT2))


def load_task(config, number=0):
    return TaskLoader(config).load(config.harness.tasks[number])


def all_rows(model, config):
    return [row for rows in run_harness(model, config, CPU) for row in rows]


def requests(kind, arguments):
    return [Instance(kind, {}, each, 0, ("task", n, 1)) for n, each in enumerate(arguments)]


def test_all_three_kinds_of_request_match_lm_evals_own_back_end(model, witness):
    ours, long = HarnessModel(model, CPU), "One thing follows another. " * 30
    pairs = [
        ("Answer:", " A"),
        ("Answer:", " B or C"),
        ("Answer: ", "A"),
        ("", "Hello"),
        (long, " end"),
    ]
    asked = requests("loglikelihood", pairs)
    for actual, expected in zip(
        ours.loglikelihood(asked), witness.loglikelihood(asked), strict=True
    ):
        assert tuple(actual) == pytest.approx(expected, abs=1e-4)
    asked = requests("loglikelihood_rolling", [("Short.",), (long,)])
    assert ours.loglikelihood_rolling(asked) == pytest.approx(witness.loglikelihood_rolling(asked))
    settings = {"until": ["ing"], "max_gen_toks": 16, "do_sample": False}
    asked = requests("generate_until", [(text, settings) for text in ("Once", "def f(x):", long)])
    assert ours.generate_until(asked) == witness.generate_until(asked)


@pytest.mark.parametrize(
    ("context", "answer"), [("The hou", "se"), ("Answer: (", ")"), ("t", "he")]
)
def test_an_answer_that_a_token_swallows_is_still_scored(context, answer, model):
    request = encode_pair(model, context, answer)
    assert request.context
    assert request.continuation
    assert model.tokenizer.decode([*request.context, *request.continuation]) == context + answer


def test_stock_tasks_on_local_rows_give_lm_evals_figures(model, witness, public_data):
    tasks = ["piqa", "lambada_openai", {"task": "arc_challenge", "doc_to_text": "{{question}}"}]
    config = EvalConfig(harness={"tasks": tasks, "limit": 12}, data_dir=str(public_data / "eval"))
    expected = {}
    for number in range(3):
        task = load_task(config, number)
        expected |= lm_eval.evaluate(witness, task, limit=12, bootstrap_iters=0)["results"]
    rows = all_rows(model, config)
    assert len(rows) == 6
    for row in rows:
        assert row["value"] == pytest.approx(
            expected[row["task"]][f"{row['metric']},none"], rel=1e-4
        )


def write_piqa(folder, split):
    rows = [{"goal": f"{split} {n}", "sol1": "yes", "sol2": "no", "label": 0} for n in range(3)]
    (folder / "piqa").mkdir(exist_ok=True)
    (folder / f"piqa/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_a_split_must_exist_only_once_it_is_used(tmp_path):
    write_piqa(tmp_path, "validation")
    load_task(EvalConfig(harness={"tasks": ["piqa"]}, data_dir=str(tmp_path)))
    config = EvalConfig(harness={"tasks": ["piqa"], "num_fewshot": 2}, data_dir=str(tmp_path))
    with pytest.raises(bl.UserError, match=r"piqa/train\.jsonl"):
        load_task(config)
    write_piqa(tmp_path, "train")
    task = load_task(config)["tasks"]["piqa"]
    task.build_all_requests(limit=1)
    assert task.instances[0].args[0].count("Question: train") == 2


def test_the_users_own_tasks_and_groups_load_by_name_or_file(model, tmp_path):
    write_piqa(tmp_path, "validation")
    rows = {"data_files": {"test": f"{tmp_path}/piqa/validation.jsonl"}, "cache_dir": str(tmp_path)}
    (tmp_path / "mine.yaml").write_text(
        f"task: mine\ndataset_path: json\ndataset_kwargs: {rows}\ntest_split: test\n"
        "output_type: multiple_choice\ndoc_to_text: goal\ndoc_to_target: label\n"
        "doc_to_choice: [a, b]\nmetric_list: [{metric: acc}]\n"
    )
    (tmp_path / "both.yaml").write_text(
        "group: both\ntask: [mine, piqa]\naggregate_metric_list: [{metric: acc}]\n"
    )
    harness = {"tasks": ["both"], "include_path": str(tmp_path)}
    rows = all_rows(model, EvalConfig(harness=harness, data_dir=str(tmp_path)))
    assert {row["task"] for row in rows} == {"mine", "piqa", "both"}
    by_file = all_rows(model, EvalConfig(harness={"tasks": [f"{tmp_path}/mine.yaml"]}))
    assert by_file == [row for row in rows if row["task"] == "mine"]


def test_task_names_are_checked_without_lm_evals_index():
    assert len(task_folders(bl.load_config(["+experiment=large_lm"]).eval)) == 9
    assert len(task_folders(EvalConfig(harness={"tasks": ["mmlu", "ai2_arc"]}))) == 2
    with pytest.raises(bl.UserError, match="Did you mean hellaswag"):
        task_folders(EvalConfig(harness={"tasks": ["helaswag"]}))


def test_a_task_that_fails_is_named_and_does_not_cost_the_others(model, tmp_path):
    write_piqa(tmp_path, "validation")
    write_piqa(tmp_path, "train")
    tasks = [{"task": "piqa", "num_fewshot": 50}, "python_docs_next_word"]
    config, rows = EvalConfig(harness={"tasks": tasks, "limit": 2}, data_dir=str(tmp_path)), []
    with pytest.raises(bl.UserError, match="cannot run the task piqa"):
        for each in run_harness(model, config, CPU):
            rows += each
    assert [row["task"] for row in rows] == ["python_docs_next_word"]


@pytest.mark.parametrize("task", ["lambada_openai", "piqa"])
def test_gpt2_scores_each_item_as_lm_evals_own_back_end_does(task, public_data):
    asked = requests_of(task, str(public_data / "eval"), limit=12)
    ours = HarnessModel(bl.load(GPT2)._model, CPU).loglikelihood(asked)
    theirs = HFLM(GPT2, dtype="float32", device="cpu", batch_size=8).loglikelihood(asked)
    for actual, expected in zip(ours, theirs, strict=True):
        assert tuple(actual) == pytest.approx(expected, abs=1e-3)


def test_each_task_is_warned_of_the_requests_that_lost_context(model, caplog):
    def asked(kind, task, contexts, ending):
        return [
            Instance(kind, {}, (" a" * size, ending), 0, (task, number, 1))
            for number, size in enumerate(contexts)
        ]

    # The window has 64 tokens. An answer's last token is predicted but never read.
    scored = asked("loglikelihood", "long", [64, 65, 100], " b")
    scored += asked("loglikelihood", "short", [3, 63], " b b")
    generated = asked("generate_until", "written", [60, 61], {"max_gen_toks": 4})
    ours = HarnessModel(model, CPU)
    ours.loglikelihood(scored)
    ours.generate_until(generated)
    ours.loglikelihood_rolling(requests("loglikelihood_rolling", [(" a" * 100,)]))
    assert [message.partition(", to fit")[0] for message in caplog.messages] == [
        "long: 2 of 3 request(s) lost the start of their context, up to 36 token(s)",
        "written: 1 of 2 request(s) lost the start of their context, up to 1 token(s)",
    ]
