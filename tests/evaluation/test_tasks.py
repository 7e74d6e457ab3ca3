"""Tasks that shuffle, run code or have odd names, and the files of their local rows."""

import json
import random
import re

import datasets
import lm_eval
import numpy as np
import pytest
import torch
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import TaskIndex

import bytelatent as bl
from bytelatent.data.tokenizers import load_tokenizer
from bytelatent.evaluation.config import EvalConfig
from bytelatent.evaluation.harness import HarnessModel, run_harness
from bytelatent.evaluation.local_rows import read_split
from bytelatent.evaluation.task_files import _names_in, find_stock, task_folders
from bytelatent.evaluation.tasks import TaskLoader, check_tasks
from bytelatent.generation.scoring import Score
from bytelatent.generation.text_model import TextModel
from bytelatent.parallel.world import World
from tests.helpers import on_ranks, random_decoder

CPU = World(torch.device("cpu"))
GPQA = "gpqa_main_zeroshot"
SHUFFLES = """
import random
import datasets
import numpy
import torch

def _with(order_of):
    def process(rows):
        def shuffle(row):
            choices = [["right", "wrong", "bad", "false"][n] for n in order_of(4)]
            return {"text": " ".join(f"({a}) {b}" for a, b in zip("ABCD", choices)),
                    "gold": choices.index("right")}
        return datasets.Dataset.from_list([shuffle(row) for row in rows])
    return process

by_numpy = _with(numpy.random.permutation)
by_torch = _with(torch.randperm)
unseeded = _with(lambda count: random.SystemRandom().sample(range(count), count))
"""


class Oracle(TextModel):
    """Always picks the letter that stands before the word "right" in the last question."""

    def score(self, requests):
        scores = []
        for request in requests:
            context, answer = map(self.tokenizer.decode, request)
            letter = re.findall(r"(\(\w\)) right", context)[-1]
            scores.append(Score(0.0 if answer.strip() == letter else -9.0, False))
        return scores


def byte_model(kind=TextModel):
    return kind(random_decoder(max_seqlen=512), load_tokenizer("bytes", None), True, 1, 1024)


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_gpqa(folder, task=GPQA, count=24):
    answers = {f"Incorrect Answer {n}": f"wrong {n}" for n in (1, 2, 3)}
    rows = [{"Question": f"Q{n}?", "Correct Answer": "right", **answers} for n in range(count)]
    return write_rows(folder / task / "train.jsonl", rows)


def shuffling_tasks(folder):
    (folder / "shuffles.py").write_text(SHUFFLES)
    names = ["by_numpy", "by_torch", "unseeded"]
    for name in names:
        write_rows(folder / name / "test.jsonl", [{"n": n} for n in range(24)])
        (folder / f"{name}.yaml").write_text(
            f"task: {name}\ntest_split: test\noutput_type: multiple_choice\ndoc_to_text: text\n"
            f"process_docs: !function shuffles.{name}\ndoc_to_target: gold\n"
            "doc_to_choice: [(A), (B), (C), (D)]\nmetric_list: [{metric: acc}]\n"
        )
    write_gpqa(folder)
    harness = {"tasks": [GPQA, *names], "include_path": str(folder)}
    return EvalConfig(harness=harness, data_dir=str(folder))


def accuracies(model, config, world=CPU):
    rows = [row for rows in run_harness(model, config, world) for row in rows]
    return {row["task"]: row["value"] for row in rows if row["metric"] == "acc"}


def oracle_on_this_rank(config):
    world = World.join()
    random.seed(world.rank)
    return accuracies(byte_model(Oracle), config, world)


def test_a_model_that_is_always_right_scores_one_on_tasks_that_shuffle(tmp_path):
    config = shuffling_tasks(tmp_path)
    expected = dict.fromkeys(config.harness.tasks, 1.0)
    assert accuracies(byte_model(Oracle), config) == expected
    assert on_ranks(2, oracle_on_this_rank, config) == [expected] * 2


def test_a_shuffled_task_asks_what_simple_evaluate_asks(tmp_path):
    rows = write_gpqa(tmp_path, count=8)
    [folder], _ = find_stock([GPQA])
    manager = TaskManager(include_path=[folder], include_defaults=False)
    files = {"data_files": {"train": str(rows)}, "cache_dir": str(tmp_path / "cache")}
    from_file = {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": files}
    (tmp_path / "theirs.yaml").write_text(
        json.dumps({"include": str(manager.task_index[GPQA].yaml_path), **from_file})
    )
    model = byte_model()
    theirs = lm_eval.simple_evaluate(
        HarnessModel(model, CPU), tasks=[f"{tmp_path}/theirs.yaml"], task_manager=manager
    )

    config = EvalConfig(harness={"tasks": [GPQA]}, data_dir=str(tmp_path))
    task = TaskLoader(config).load(GPQA)["tasks"][GPQA]
    assert list(task.eval_docs) == [sample["doc"] for sample in theirs["samples"][GPQA]]
    assert len({doc["answer"] for doc in task.eval_docs}) > 1
    assert accuracies(model, config) == {GPQA: theirs["results"][GPQA]["acc,none"]}


def test_the_examples_of_a_shuffled_task_are_the_documents_that_it_asks(tmp_path):
    write_gpqa(tmp_path, name := "gpqa_main_n_shot")
    config = EvalConfig(harness={"tasks": [name], "num_fewshot": 2}, data_dir=str(tmp_path))
    task = TaskLoader(config).load(name)["tasks"][name]
    assert list(task.sampler.df) == list(task.eval_docs)


def test_an_evaluation_leaves_the_random_generators_as_they_were(tmp_path):
    def draws(between):
        random.seed(5)
        np.random.seed(5)
        torch.manual_seed(5)
        between()
        return random.random(), np.random.rand(), torch.rand(()).item()

    config, model = shuffling_tasks(tmp_path), byte_model(Oracle)
    assert draws(lambda: accuracies(model, config)) == draws(lambda: None)
    assert draws(lambda: check_tasks(config)) == draws(lambda: None)


@pytest.mark.parametrize("task", ["humaneval", "mbpp", {"task": "piqa", "unsafe_code": True}])
def test_a_task_that_runs_code_is_refused_before_it_is_loaded(task):
    with pytest.raises(bl.UserError, match=r"set eval\.harness\.confirm_run_unsafe_code=true"):
        check_tasks(EvalConfig(harness={"tasks": [task]}))


def test_a_task_that_runs_code_runs_with_consent_also_from_a_groups_file(tmp_path):
    write_gpqa(tmp_path, count=2)
    (tmp_path / "group.yaml").write_text(f"group: mine\ntask: [{GPQA}]\n")
    harness = {"tasks": [{"task": f"{tmp_path}/group.yaml", "unsafe_code": True}]}
    model = byte_model(Oracle)
    with pytest.raises(bl.UserError, match=f"The task {GPQA} runs the code"):
        accuracies(model, EvalConfig(harness=harness, data_dir=str(tmp_path)))
    harness["confirm_run_unsafe_code"] = True
    assert accuracies(model, EvalConfig(harness=harness, data_dir=str(tmp_path))) == {GPQA: 1.0}


def test_names_are_found_as_lm_evals_index_finds_them(tmp_path):
    files = [
        "task: a_(b)\ntag: one two\n",
        "\ufeff'task' : \"it's #1, é\"  # a note\r\ntag: [x/y, 'z,z']\r\n",
        "task:\n  on the next line\ntag:\n# a note\n\n- first(1)\n-   second\nother: no\n",
        "group: all of them\ntask:\n  - elsewhere\n  - task: a_(b)\n",
        "tag: [\n  spread,\n  out\n]\ntask: last",
    ]
    for number, text in enumerate(files):
        (tmp_path / f"{number}.yaml").write_bytes(text.encode())
    assert set(_names_in(tmp_path)) == set(TaskIndex.build([tmp_path]))
    assert len(set(_names_in(tmp_path))) == 12
    assert task_folders(EvalConfig(harness={"tasks": ["egymmlu_arabic_language_(general)"]}))


def test_a_tag_gathers_its_tasks_from_all_folders():
    folders, _ = find_stock(["math_word_problems"])
    assert {folder.name for folder in folders} >= {"gsm8k", "mathqa", "minerva_math"}


def test_local_rows_have_the_columns_that_datasets_gives_them(tmp_path, caplog):
    rows = [{"q": "a", "n": 1}, {"q": "b", "n": 2.5, "hint": "late"}]
    path = write_rows(tmp_path / "test.jsonl", rows)
    expected = datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path))
    assert list(read_split(path)) == list(expected)
    assert "1 of 2 documents have no 'hint', first number 1" in caplog.text


def test_a_column_of_mixed_types_is_named(tmp_path):
    path = write_rows(tmp_path / "test.jsonl", [{"label": 0}, {"label": "1"}])
    with pytest.raises(bl.UserError, match=r"test\.jsonl: the values of 'label'"):
        read_split(path)


def test_rows_that_lack_the_tasks_columns_are_not_blamed_on_the_hub(tmp_path):
    write_rows(tmp_path / "piqa/validation.jsonl", [{"question": "?"}])
    with pytest.raises(bl.UserError, match="Check that its rows have the task's columns"):
        check_tasks(EvalConfig(harness={"tasks": ["piqa"]}, data_dir=str(tmp_path)))
