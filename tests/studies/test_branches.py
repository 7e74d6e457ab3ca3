import json
import shutil

import pytest
import torch

import bytelatent as bl
from bytelatent.api import launching
from bytelatent.system.files import read_rows
from tests.helpers import ROOT, column, debug_config, digest, fit, on_ranks, run_here, saved_steps
from tests.studies.conftest import BRIEFLY

TOKENS = [[5, 70, 101, 33, 9, 200]]


def at(run, step):
    return run / f"checkpoints/{step:010d}"


def branch(origin, folder, *overrides):
    return bl.load_config([f"branch_from={origin}", f"dump_dir={folder}", *overrides])


def test_an_unchanged_branch_is_its_parent_bit_for_bit_and_only_reads_it(parent, tmp_path):
    before = digest(parent)
    fit(branch(at(parent, 4), tmp_path))
    assert column(tmp_path, "step") == list(range(5, 13))
    for name in ("loss", "grad_norm", "lr", "tokens"):
        assert column(tmp_path, name) == column(parent, name)[4:]
    assert torch.equal(bl.load(tmp_path).logits(TOKENS), bl.load(parent).logits(TOKENS))
    assert digest(parent) == before


@pytest.mark.slow
@pytest.mark.parametrize("layout", [[], ["distributed.tp_size=2"]])
def test_a_branch_on_other_ranks_differs_only_by_rounding(layout, parent, tmp_path):
    on_ranks(2, fit, branch(at(parent, 4), tmp_path, *layout))
    assert column(tmp_path) == pytest.approx(column(parent)[4:], abs=1e-5)


def test_a_queued_branch_outlives_its_parent(parent, tmp_path, monkeypatch):
    copy = shutil.copytree(parent, tmp_path / "copy")
    command = [f"branch_from={at(copy, 8)}", "name=b", "stop.every_steps=2"]

    def prune_the_parent_first(config, plugins):
        shutil.rmtree(copy, ignore_errors=True)
        fit(config)

    monkeypatch.setattr(launching, "train_locally", prune_the_parent_first)
    for _ in range(2):
        run_here("train", "-m", *command, "seed=42,1")
    assert column(tmp_path / "b/seed=42") == column(parent)[8:]
    assert "the parent of seed=42" in bl.Report(tmp_path / "b/seed=42").html


def test_an_anneal_falls_from_the_parents_rate_to_zero_on_its_own_mix(parent, tmp_path):
    overrides = ["anneal=true", "steps=14", "data.sources={python_docs:1}", "stop.every_steps=11"]
    overrides += ["data.sources_after={12:{python_code:1}}"]
    fit(branch(at(parent, 8), tmp_path, *overrides))
    fit(bl.load_config([f"+experiment={tmp_path}/config.yaml"]))
    peak = column(parent, "lr")[8]
    assert column(tmp_path, "lr") == pytest.approx([peak * (6 - n) / 6 for n in range(6)])
    docs = column(tmp_path, "tokens/python_docs")
    assert docs[0] < docs[3] and "optim.scheduler" in json.dumps(
        read_rows(tmp_path / "changes.jsonl")
    )


def test_new_sources_take_the_place_of_a_mix_that_the_parent_has_changed_to(tmp_path):
    fit(debug_config(tmp_path / "a", *BRIEFLY, "steps=2", "data.sources_after={1:{python_code:1}}"))
    config = branch(tmp_path / "a", tmp_path / "b", "steps=4", "data.sources={python_docs:1}")
    assert config.data.shares_after(2) == {"python_docs": 1}
    with pytest.raises(bl.UserError, match="would do nothing"):
        branch(tmp_path / "a", tmp_path / "b", "steps=4", "data.sources.python_docs=9")


def test_a_branch_may_have_another_batch_length_rope_and_frozen_parts(parent, tmp_path):
    changes = ["data.global_batch_size=4", "data.seq_len=128", "steps=14"]
    changes += ["model.rope_scaling={rope_type:yarn,factor:4}"]
    changes += ["optim.groups=[{match:embedding.*,frozen:true}]"]
    with bl.Trainer(branch(parent, tmp_path / "long", *changes)) as trainer:
        embedding = trainer.model.embedding.weight.clone()
        trainer.fit()
        assert torch.equal(trainer.model.embedding.weight, embedding)
    model = trainer.config.model
    assert (model.rope_scaling.original_max_position_embeddings, model.max_seqlen) == (64, 256)
    fit(branch(tmp_path / "long", tmp_path / "further", "steps=15"))
    assert column(tmp_path / "further", "step") == [15]
    assert [row["step"] for row in read_rows(tmp_path / "further/logs/parent_metrics.jsonl")] == [
        *range(1, 15)
    ]
    with pytest.raises(bl.UserError, match="groups"):
        bl.Trainer(branch(tmp_path / "long", tmp_path / "thawed", "steps=15", "optim.groups=[]"))


def test_a_branch_of_a_tuned_model_needs_nothing_of_what_that_started_from(parent, tmp_path):
    start = shutil.copytree(at(parent, 12), tmp_path / "start")
    saves = "checkpoint.dump={every:2,keep:0}"
    fit(debug_config(tmp_path / "a", *BRIEFLY, f"init_from={start}", "steps=4", saves))
    shutil.rmtree(start)
    fit(branch(at(tmp_path / "a", 2), tmp_path / "b"))
    assert column(tmp_path / "b") == column(tmp_path / "a")[2:]


def test_a_branch_of_a_released_run_goes_on_as_that_run_does(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/v1", tmp_path / "v1"))
    step = saved_steps("run")[-1]
    fit(branch("run", "branch"))
    fit(bl.load_config(["+experiment=run/config.yaml", "stop.every_steps=null"]))
    assert column("branch") == column("run")[step:] != []


def test_a_parents_code_runs_only_if_it_is_named(tmp_path):
    lion = f"plugins=['{ROOT}/examples/lion.py']"
    fit(debug_config(tmp_path / "a", *BRIEFLY, lion, "optim.name=lion", "steps=1"))
    with pytest.raises(bl.UserError, match="plugins, which runs code"):
        branch(tmp_path / "a", tmp_path / "b", "steps=2")
    fit(branch(tmp_path / "a", tmp_path / "b", "steps=2", lion))
    assert column(tmp_path / "b", "step") == [2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("", "would end at step 12"),
        ("steps=14 model.dim=32", "a branch cannot change"),
        ("steps=14 optim.name=muon", "optim.name"),
        ("steps=14 data.added_tokens=[abc]", "other added tokens"),
        ("steps=14 init_from=gpt", "Keep one"),
        ("steps=14 dump_dir={parent}", "needs a folder of its own"),
        ("branch_from={parent}/checkpoints/0000000005", "has kept the steps 4, 8, 12"),
        ("branch_from=null anneal=true", "is for a branch"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(overrides, message, parent, tmp_path):
    before = digest(parent)
    with pytest.raises(bl.UserError, match=message):
        fit(branch(parent, tmp_path / "b", *overrides.format(parent=parent).split()))
    assert not (tmp_path / "b").exists() and digest(parent) == before


def test_a_branchs_folder_takes_no_other_parent(parent, tmp_path):
    fit(branch(at(parent, 8), tmp_path, "stop.every_steps=9"))
    for other in (at(parent, 4), "null"):
        with pytest.raises(bl.UserError, match="holds a branch that began with"):
            fit(debug_config(tmp_path, f"branch_from={other}"))


def test_a_name_may_repeat_the_parents_folders_and_cannot_lead_into_the_parent(parent):
    for name, folder in [("b", "b"), (f"{parent.parent.name}/b", "b"), ("anneals/b", "anneals/b")]:
        config = bl.load_config([f"branch_from={parent}", f"name={name}"])
        assert config.dump_dir == str(parent.parent / folder)
    with pytest.raises(bl.UserError, match="within the parent's folder"):
        branch(parent, at(parent, 4))
    with pytest.raises(bl.UserError, match="within the parent's folder"):
        bl.load_sweep([f"branch_from={parent}", "name=parent", "optim.lr=0.1,0.2"])
