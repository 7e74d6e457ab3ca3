import json

import pytest

import bytelatent as bl
from bytelatent.commands.evaluating import evaluate
from bytelatent.config.commands import load_eval_command, load_generate_command
from tests.helpers import on_ranks, run_app, write_jsonl
from tests.pretrained.families import random_model

LABELLED = {"text": ["w", "x", "y", "z"], "label": ["A", "B", "C", "D"]}
ARC = {"question": "Why?", "choices": LABELLED, "answerKey": "B"}
# One row in the shape of each of large_lm's tasks, and the split that is scored.
ROWS = {
    "hellaswag": {"activity_label": "Tea", "ctx_a": "He boils.", "ctx_b": "he"}
    | {"endings": ["pours.", "flies.", "sinks.", "melts."], "label": "0"},
    "boolq": {"passage": "Sky is blue.", "question": "is it blue", "label": 1},
    "piqa": {"goal": "Open it", "sol1": "pull it", "sol2": "pull at air", "label": 0},
    "social_iqa": {"context": "Al left.", "question": "Why?", "label": "1"}
    | {"answerA": "late", "answerB": "blue", "answerC": "up"},
    "winogrande": {"sentence": "Al beat Bo as _ ran.", "option1": "Al", "option2": "Bo"}
    | {"answer": "1"},
    "openbookqa": {"question_stem": "Ice is", "choices": LABELLED, "answerKey": "A"},
    "arc_easy": ARC,
    "arc_challenge": ARC,
    "race": {"article": "A tale."}
    | {"problems": str([{"question": "Who?", "answer": "A", "options": list("abcd")}])},
    "commonsense_qa": {"question": "Where?", "answerKey": "A"}
    | {"choices": {"text": list("vwxyz"), "label": list("ABCDE")}},
    "copa": {"premise": "It rained.", "question": "cause", "label": 0}
    | {"choice1": "Clouds came.", "choice2": "Sun shone."},
}


def figures(folder):
    return bl.Run(folder).evals.set_index(["step", "task", "metric"])["value"].to_dict()


def test_all_of_large_lms_tasks_run_on_local_rows_and_agree_on_two_ranks(finished_run, tmp_path):
    for task, row in ROWS.items():
        split = (
            "test" if task in ("openbookqa", "arc_easy", "arc_challenge", "race") else "validation"
        )
        (tmp_path / task).mkdir()
        (tmp_path / task / f"{split}.jsonl").write_text(f"{json.dumps(row)}\n" * 3)
    arguments = [f"model_path={finished_run.path}", "eval=commonsense", f"eval.data_dir={tmp_path}"]
    arguments += ["eval.validation.max_steps=3", "eval.generator.dtype=fp32"]
    table = run_app("eval", *arguments, f"dump_dir={tmp_path}/one").stdout.partition("Step 20")[2]
    assert all(task in table for task in ROWS)
    on_ranks(2, evaluate, load_eval_command([*arguments, f"dump_dir={tmp_path}/two"]))
    assert figures(tmp_path / "two") == pytest.approx(figures(tmp_path / "one"))


def test_a_checkpoint_is_evaluated_as_its_run_did(finished_run, tmp_path):
    checkpoint = finished_run.path / "checkpoints/0000000010"
    evaluate(load_eval_command([f"model_path={checkpoint}", f"dump_dir={tmp_path}"]))
    assert bl.Run(tmp_path).evals.equals(finished_run.evals.query("step == 10"))


def test_a_hub_model_needs_something_to_score_and_is_step_0(tmp_path):
    random_model("llama").save_pretrained(tmp_path / "model")
    base = [f"model_path={tmp_path}/model", f"dump_dir={tmp_path}", "data.tokenizer.name=bytes"]
    with pytest.raises(bl.UserError, match="nothing to evaluate"):
        evaluate(load_eval_command(base))
    write_jsonl(tmp_path / "a.jsonl", ["trained on"])
    own_text = [*base, f"data.root_dir={tmp_path}", "data.sources={a.jsonl:1}"]
    with pytest.raises(bl.UserError, match=r"no \*\.val\."):
        evaluate(load_eval_command(own_text))
    write_jsonl(tmp_path / "a.val.jsonl", ["held out"])
    evaluate(load_eval_command(own_text))
    assert figures(tmp_path)[0, "validation/a.jsonl", "loss"] > 4


@pytest.mark.parametrize("prompt", ["a, b", "'quoted'", 'x="${y}" \\', "", "null", "[1,2]\n{a:é}"])
def test_a_prompt_is_taken_verbatim(prompt):
    assert load_generate_command(["model_path=m", f"prompt={prompt}"]).prompt == prompt


def test_a_stop_string_can_hold_a_newline():
    assert load_generate_command(["model_path=m", r'stop=["\n\n",END]']).stop == ["\n\n", "END"]


def test_the_generate_command_prints_the_prompt_and_what_the_library_gives(finished_run):
    prompt, settings = "def f(x, 'y'):", {"max_new_tokens": 30, "temperature": 0.7, "seed": 5}
    arguments = [f"{key}={value}" for key, value in settings.items()]
    result = run_app("generate", f"model_path={finished_run.path}", f"prompt={prompt}", *arguments)
    assert (
        result.stdout
        == prompt + bl.load(finished_run.path).generate([prompt], **settings)[0] + "\n"
    )
    error = run_app("generate", f"model_path={finished_run.path}", "temprature=1", status=2).stderr
    assert "Did you mean temperature?" in error
