import json
import shutil
from pathlib import Path

import pytest
import torch

import bytelatent as bl
from bytelatent.data import embedded, lanes
from bytelatent.objectives.next_token import NextToken
from bytelatent.system.files import read_rows
from tests.helpers import ROOT, debug_config, on_ranks, run_here, saved_steps
from tests.studies.conftest import BRIEFLY
from tests.studies.test_branches import at, branch


class Seeing(NextToken, bl.Callback):
    """Notes what the model is given, by step and row. A step that is trained again replaces it."""

    def __init__(self, spike_at_batch=None):
        super().__init__()
        self.seen, self._rows, self._spike = {}, {}, spike_at_batch

    def sums(self, batch, head, hidden):
        for number, row in enumerate(batch.row_ids.tolist()):
            length = None if batch.lengths is None else batch.lengths[number]
            self._rows[row] = batch.tokens[number, :length].tolist()
        has_spike = self._spike is not None and self._spike * 8 in batch.row_ids
        return super().sums(batch, head, hidden * (torch.nan if has_spike else 1))

    def after_step(self, loop):
        self.seen[loop.step], self._rows = self._rows, {}


def fit_and_see(config, spike_at_batch=None):
    seeing = Seeing(spike_at_batch)
    bl.Trainer(config, objective=seeing, callbacks=[seeing]).fit()
    return seeing.seen


@pytest.fixture
def shown(capsys):
    def show(run, step, *overrides):
        capsys.readouterr()
        run_here("data", run, f"step={step}", "json=true", *overrides)
        return json.loads(capsys.readouterr().out)["rows"]

    return show


def assert_shows(shown, run, seen, rows_in_a_step=None):
    assert seen
    for step, rows in seen.items():
        expected = [rows[row] for row in sorted(rows)][-(rows_in_a_step or len(rows)) :]
        assert [row["tokens"] for row in shown(run, step)] == expected, step


@pytest.mark.slow
def test_a_step_is_shown_as_it_was_seen_through_changes_of_mix_batch_and_ranks(shown, tmp_path):
    settings = ["eval=none", "steps=12", "logging.position_freq=5", "stop.every_steps=4"]
    settings += ["data.ramp_up={rows:4,steps:3}", "data.sources_after={2:{python_docs:1}}"]
    settings += ["checkpoint.dump={every:1,keep:1}", "resume.accept_changes=true"]
    seen = fit_and_see(debug_config(tmp_path, *settings))
    settings += ["data.sources_after={2:{python_code:3,python_docs:1}}"]
    first, second = on_ranks(2, fit_and_see, debug_config(tmp_path, *settings))
    seen |= {step: first[step] | second[step] for step in first}
    seen |= fit_and_see(
        debug_config(tmp_path, *settings, "data.global_batch_size=12", "data.seq_len=32")
    )
    assert list(seen) == list(range(1, 13)) and saved_steps(tmp_path) == [10, 12]
    assert_shows(shown, tmp_path, seen)


def test_a_step_after_a_rollback_is_shown_with_the_batch_that_it_got(shown, tmp_path):
    settings = ["steps=6", "optim.spikes.max_rollbacks=1", "checkpoint.dump.every=2"]
    config = debug_config(tmp_path, *BRIEFLY, *settings, "logging.position_freq=3")
    seen = fit_and_see(config, spike_at_batch=3)
    assert min(seen[4]) == 5 * 8
    assert_shows(shown, tmp_path, seen, rows_in_a_step=8)


def test_ids_beyond_the_bytes_are_shown_as_they_are(shown, tmp_path):
    tokenizer = "data.tokenizer={name:tiktoken,path:'embedded://bpe-1792'}"
    seen = fit_and_see(debug_config(tmp_path, *BRIEFLY, "steps=2", tokenizer))
    assert max(seen[1][0]) > 1000
    assert_shows(shown, tmp_path, seen)


def test_each_piece_is_text_of_the_document_that_is_named(shown, parent, capsys):
    texts = {name: list(embedded.texts(name, "*.chunk.*")) for name in embedded.SOURCES}
    pieces = [
        each for step in (1, 7, 12) for row in shown(parent, step) for each in row["documents"]
    ]
    assert {piece["source"] for piece in pieces} == set(texts)
    for piece in pieces:
        assert piece["text"].strip("\ufffd") in texts[piece["source"]][piece["document"]]
    assert shown(parent, 7, "rows=[5]") == shown(parent, 7)[5:6]
    run_here("data", parent, "step=7", "rows=[5]")
    assert capsys.readouterr().out.startswith("-- step 7, row 5: python_")


def test_the_work_does_not_grow_with_the_step(shown, parent, monkeypatch):
    calls, next_row = [], lanes.Lane.next_row
    monkeypatch.setattr(lanes.Lane, "next_row", lambda *both: calls.append(1) or next_row(*both))
    shown(parent, 11, "rows=[0]")
    assert len(calls) == 1


def test_a_branch_shows_its_own_steps_and_its_parents(shown, parent, tmp_path):
    seen = fit_and_see(branch(at(parent, 8), tmp_path, "data.sources={python_docs:1}"))
    assert_shows(shown, tmp_path, seen)
    assert shown(tmp_path, 8) == shown(parent, 8)


@pytest.mark.parametrize("tokenizer", ["tiktoken", "bytes"])
def test_examples_are_shown_with_their_places(tokenizer, shown, tmp_path):
    settings = ["+experiment=sft", "+scale=tiny", "steps=3", "eval=none", f"dump_dir={tmp_path}"]
    settings += [f"data.tokenizer.name={tokenizer}"]
    assert_shows(shown, tmp_path, fit_and_see(bl.load_config([*settings, "eval.enabled=false"])))
    assert ", line " in shown(tmp_path, 2)[0]["documents"][0]["document"]


def test_a_released_run_is_read_from_its_checkpoints(shown, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/v1", tmp_path / "v1"))
    values = bl.load_config(["+experiment=run/config.yaml", "dump_dir=again"])
    seen = fit_and_see(values)
    assert_shows(shown, "run", {step: seen[step] for step in (1, saved_steps("run")[-1])})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("step=13", "has not reached"), ("step=2 rows=[8]", "no row 8"), ("", "step is not set")],
)
def test_mistakes_are_named(arguments, message, parent):
    with pytest.raises(bl.UserError, match=message):
        run_here("data", parent, *arguments.split())


def test_all_checkpoints_get_the_scores_that_they_lack(parent, tmp_path, monkeypatch):
    from bytelatent.pretrained import loading

    run, loaded, load = shutil.copytree(parent, tmp_path / "run"), [], loading.load_decoder
    monkeypatch.setattr(loading, "load_decoder", lambda *all: loaded.append(1) or load(*all))
    task = ["eval.harness.tasks=[python_docs_next_word]", "eval.harness.limit=2"]
    task += ["eval.validation.max_steps=1"]
    run_here("eval", f"model_path={at(run, 8)}", f"dump_dir={run}", *task)
    for _ in range(2):
        run_here("eval", f"model_path={run}", "checkpoints=all", *task)
    rows = [row for row in read_rows(run / "evals.jsonl") if row["metric"] == "acc"]
    assert ([row["step"] for row in rows], len(loaded)) == ([4, 8, 12], 3)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\ufeffdef f(\r\n\r\nGröße\r\n"),
        ("p.jsonl", '{"prompt": "def f(", "id": 1}\n{"prompt": "Größe", "id": 2}'),
        ("p.csv", "id,prompt\n1,def f(\n2,Größe\n"),
    ],
)
def test_a_file_of_prompts_gives_a_file_of_completions(name, content, parent, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    command = [f"model_path={parent}", f"prompts_file={tmp_path / name}", f"out={tmp_path}/o.jsonl"]
    run_here("generate", *command, "max_new_tokens=6", "temperature=1", "seed=3")
    rows, prompts = read_rows(tmp_path / "o.jsonl"), ["def f(", "Größe"]
    expected = bl.load(parent).generate(prompts, max_new_tokens=6, temperature=1, seed=3)
    assert [(row["prompt"], row["completion"]) for row in rows] == [
        *zip(prompts, expected, strict=True)
    ]
    assert all(("id" in row) != name.endswith(".txt") for row in rows)
    with pytest.raises(bl.UserError, match="exists already"):
        run_here("generate", *command)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a"}\n{"question": "b"}', "line 2 has no prompt.*question"),
        ('{"prompt": "a", "completion": "b"}', "would be lost"),
        ("\n", "holds no prompts"),
    ],
)
def test_a_bad_prompt_is_named(content, message, parent, tmp_path):
    Path(tmp_path, "p.jsonl").write_text(content)
    with pytest.raises(bl.UserError, match=message):
        run_here("generate", f"model_path={parent}", f"prompts_file={tmp_path}/p.jsonl")


def test_no_step_is_shown_that_was_never_trained_or_is_another_runs(shown, tmp_path):
    settings = [*BRIEFLY, "logging.freq=10", "stop.every_steps=2"]
    fit_and_see(debug_config(tmp_path / "parent", *settings))
    with pytest.raises(bl.UserError, match="has not reached step 3"):
        shown(tmp_path / "parent", 3)
    fit_and_see(branch(tmp_path / "parent", tmp_path / "branch", "steps=3"))
    assert shown(tmp_path / "branch", 2)
    shutil.rmtree(tmp_path / "parent")
    fit_and_see(debug_config(tmp_path / "parent", *settings, "seed=7"))
    with pytest.raises(bl.UserError, match="Name that run where it is now"):
        shown(tmp_path / "branch", 2)
