"""apps.eval and apps.generate replace only what they wrote themselves."""

import io
import json
import shutil
import sys

import pytest

import bytelatent as bl
from bytelatent.commands import typed_input
from bytelatent.commands.evaluating import evaluate
from bytelatent.config.commands import load_eval_command
from bytelatent.run.blt import pictures
from bytelatent.run.blt.patches import Patches
from bytelatent.system.files import read_rows
from tests.helpers import debug_config, digest, fit, write_jsonl
from tests.pretrained.families import random_model

SHORT = ["steps=2", "eval.enabled=false", "checkpoint.dump={every:1,keep:0}"]
SHORT += ["data.load_async=false"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    home = tmp_path_factory.mktemp("runs")
    fit(debug_config(home / "a", *SHORT))
    fit(debug_config(home / "c", *SHORT, "optim.lr=1e-4"))
    return home


def score(model, folder, *overrides):
    settings = ["eval.validation.max_steps=1", *overrides]
    evaluate(load_eval_command([f"model_path={model}", f"dump_dir={folder}", *settings]))
    return read_rows(folder / "evals.jsonl")


def assert_refused(model, folder, message, *overrides):
    before = digest(folder)
    with pytest.raises(bl.UserError, match=message):
        score(model, folder, *overrides)
    assert digest(folder) == before


def step(run, number):
    return run / f"checkpoints/{number:010d}"


def test_another_model_is_refused_at_any_step_and_in_the_same_place(runs, tmp_path):
    run, scores = shutil.copytree(runs / "a", tmp_path / "run"), tmp_path / "scores"
    score(run, scores)
    lone = shutil.copytree(step(runs / "c", 1), tmp_path / "lone")
    for other in (runs / "c", step(runs / "c", 1), lone):
        assert_refused(other, scores, f"scores of another model: {step(run, 2)}, not")
    shutil.rmtree(run)
    assert_refused(shutil.copytree(runs / "c", run), scores, "before its weights changed")


def test_the_same_model_is_scored_again_when_moved_and_at_other_steps(runs, tmp_path):
    run, scores = shutil.copytree(runs / "a", tmp_path / "run"), tmp_path / "scores"
    first = score(run, scores)
    run = run.rename(tmp_path / "moved")
    assert score(run, scores) == first
    score(step(run, 1).rename(tmp_path / "lone"), scores)

    # No checkpoint that was scored is left, and the config has changed since.
    fit(debug_config(run, *SHORT, "name=moved", "steps=3", "resume.accept_changes=true"))
    shutil.rmtree(step(run, 2))
    assert {row["step"] for row in score(run, scores)} == {1, 2, 3}


def test_a_runs_folder_takes_only_its_own_scores(runs, tmp_path):
    run = shutil.copytree(runs / "a", tmp_path / "run")
    assert_refused(runs / "c", run, "scores of another model")
    assert {row["step"] for row in score(run, run)} == {2}


def test_hugging_face_models_are_told_apart_by_their_weights(tmp_path):
    model = random_model("llama")
    model.save_pretrained(tmp_path / "one")
    next(model.parameters()).data += 1
    model.save_pretrained(tmp_path / "two")
    write_jsonl(tmp_path / "a.jsonl", ["trained on"])
    write_jsonl(tmp_path / "a.val.jsonl", ["held out"])
    text = ["data.tokenizer.name=bytes", f"data.root_dir={tmp_path}", "data.sources={a.jsonl:1}"]
    first = score(tmp_path / "one", scores := tmp_path / "scores", *text)
    assert_refused(tmp_path / "two", scores, "scores of another model", *text)
    assert score((tmp_path / "one").rename(tmp_path / "moved"), scores, *text) == first


def test_a_folder_that_does_not_name_its_model_keeps_its_rows(runs, tmp_path):
    first = score(runs / "a", tmp_path)
    (tmp_path / "scored.json").unlink()
    assert_refused(runs / "c", tmp_path, "does not say whose the first is")
    assert score(runs / "a", tmp_path) == first
    assert_refused(runs / "c", tmp_path, "scores of another model")


ROW = json.dumps({"step": 2, "task": "t", "metric": "m", "value": 1}) + "\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("evals.jsonl", '{"step": 7}\n'),
        ("evals.jsonl", "my notes"),
        ("evals.jsonl", ROW * 2),
        ("samples.jsonl", '{"prompt": "mine"}\n'),
        ("scored.json", "{}"),
    ],
)
def test_a_users_file_is_not_overwritten(name, text, runs, tmp_path):
    (tmp_path / name).write_text(text)
    assert_refused(runs / "a", tmp_path, f"{name} is not as apps.eval writes it")


def test_a_users_other_files_stay_beside_the_scores(runs, tmp_path):
    for name in ("report.html", "config.yaml"):
        (tmp_path / name).write_text("logging: [mine")
    before = digest(tmp_path)
    assert score(runs / "a", tmp_path)
    assert digest(tmp_path).items() >= before.items()


def test_an_evaluation_that_fails_leaves_nothing(runs, tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    settings = [f"model_path={runs}/a", f"dump_dir={tmp_path}/new/sub", "eval.validation=null"]
    command = load_eval_command(settings)
    unsayable = command.eval.model_copy(update={"prompts": ["\ud800"]})
    with pytest.raises(bl.UserError, match="not valid Unicode"):
        evaluate(command.model_copy(update={"eval": unsayable}))
    monkeypatch.setattr("bytelatent.system.run_folder.write_rows", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        score(runs / "a", tmp_path / "new/sub")
    assert list(tmp_path.iterdir()) == []


def test_a_checkpoint_cannot_consent_to_running_code(tmp_path):
    fit(debug_config(tmp_path, *SHORT, "eval.harness.confirm_run_unsafe_code=true"))
    arguments = [f"model_path={tmp_path}", "dump_dir=scores"]
    assert not load_eval_command(arguments).eval.harness.confirm_run_unsafe_code
    arguments.append("eval.harness.confirm_run_unsafe_code=true")
    assert load_eval_command(arguments).eval.harness.confirm_run_unsafe_code


@pytest.mark.parametrize("name", ["a.png", "a.svg", "a.pdf"])
def test_a_picture_replaces_only_one_of_ours(name, tmp_path):
    path = pictures.picture_path(f"{tmp_path}/{name}")
    pictures.save_picture(Patches(b"ab", [0], None, None), path)
    assert pictures.picture_path(str(path)) == path
    path.write_bytes(b"mine")
    with pytest.raises(bl.UserError, match="exists already"):
        pictures.picture_path(str(path))
    assert list(tmp_path.iterdir()) == [path]


def test_a_prompt_is_read_as_any_editor_saves_it(monkeypatch):
    def read(content):
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BytesIO(content), "ascii", newline="")
        )
        typed_input.read_input_as_text()
        return typed_input.check_input(sys.stdin.read(), reads_bytes=False)

    assert read("\ufeffé\r\nb\rc\n".encode()) == "é\nb\nc\n"
    for encoding in ("utf-16", "utf-16-le", "cp1252"):
        with pytest.raises(bl.UserError, match="Save the prompt as UTF-8"):
            read("café".encode(encoding))
