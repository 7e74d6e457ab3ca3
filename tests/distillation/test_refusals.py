"""Teachers and settings that cannot work are refused before any memory is taken."""

import json
import re
import shutil

import pytest

import bytelatent as bl
from bytelatent.data.tokenizer_match import find_mismatch
from bytelatent.data.tokenizers import load_tokenizer
from bytelatent.run.preflight import preflight
from tests.helpers import fit
from tests.parallel.layouts import spelt
from tests.posttrain.runs import tiny


def test_a_teacher_with_another_tokenizer_is_refused_by_name(teacher, tmp_path):
    config = tiny("distill", tmp_path / "run", f"objective.teacher={teacher}")
    with pytest.raises(bl.UserError, match=f"{re.escape(str(teacher))} has another tokenizer"):
        bl.Trainer(config)
    assert not (tmp_path / "run").exists()


def test_two_ids_that_have_traded_places_are_found(student, teacher, tmp_path):
    changed = shutil.copytree(teacher, tmp_path / "teacher")
    settings = json.loads((changed / "tokenizer.json").read_text())
    ids = settings["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (changed / "tokenizer.json").write_text(json.dumps(settings))
    config = tiny("distill", tmp_path / "run", f"init_from={student} objective.teacher={changed}")
    with pytest.raises(bl.UserError, match="the id 101 is 'b' there, and 'a' here"):
        preflight(config, ranks=1)


def test_the_kind_of_a_tokenizers_file_does_not_count(student, teacher, tmp_path):
    settings = f"init_from={student} objective.teacher={teacher.parent}/run"
    run = preflight(tiny("distill", tmp_path, settings), ranks=1)
    assert run.manifest.teacher.path.startswith(f"{teacher.parent}/run/checkpoints")


@pytest.mark.slow
def test_a_base_model_shares_the_tokenizer_of_its_chat_model_and_not_gpt2s():
    names = ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    base, chat, gpt2 = (load_tokenizer("hf", name) for name in [*names, "openai-community/gpt2"])
    assert find_mismatch(base, chat) is None and find_mismatch(chat, base) is None
    assert "the id 0 is '!' there" in find_mismatch(base, gpt2)


def test_a_reward_model_cannot_teach(student, tmp_path):
    fit(tiny("orm", tmp_path / "orm", f"init_from={student} steps=1"))
    settings = f"init_from={student} objective.teacher={tmp_path}/orm"
    with pytest.raises(bl.UserError, match="A reward model gives no distribution"):
        preflight(tiny("distill", tmp_path / "run", settings), ranks=1)


def test_a_layout_must_suit_the_teacher_too(student, tmp_path):
    settings = f"objective.teacher={student} model.n_heads=8 data.tokenizer.name=bytes"
    config = tiny("distill", tmp_path, settings, *spelt("tp_size=8"))
    with pytest.raises(bl.UserError, match=r"objective\.teacher is split as the student is"):
        preflight(config, ranks=8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("objective.teacher=null", "needs a teacher"),
        ("objective.teacher=./absent", r"objective\.teacher: There is no model at"),
        ("objective.divergence=kl", "forward_kl"),
        ("objective.temperature=0", r"objective\.temperature"),
        ("objective.jsd_beta=0.2", r"needs objective\.divergence=jsd"),
        ("objective.rollout.temperature=2", r"need objective\.on_policy"),
        ("objective.on_policy=0.5 objective.records=text", "samples replies to prompts"),
        ("objective.on_policy=1 objective.label_weight=1", "there are no labels"),
        ("objective.on_policy=0.5 data.packing=true", "not packed"),
        ("objective.on_policy=1 objective.rollout.max_new_tokens=128", "no room"),
    ],
)
def test_a_mistake_is_named(settings, message, tmp_path):
    with pytest.raises(bl.UserError, match=message):
        preflight(tiny("distill", tmp_path, settings), ranks=1)
