"""What was sent is read back with each tracker's own code."""

import json
import sys

import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bytelatent as bl
from bytelatent.run.publishing import publish, trackers_of
from bytelatent.system.display import figure_name
from bytelatent.system.files import append_rows, read_rows
from bytelatent.system.run_folder import RunFolder
from tests.helpers import debug_config, fit, run_app

BOTH = ["logging.tensorboard=true", "logging.wandb={project:tests,mode:offline}"]
LATE = {"step": 2, "task": "late", "metric": "acc", "value": 0.25}


@pytest.fixture(autouse=True)
def own_folders_for_wandb(monkeypatch, tmp_path_factory):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp("wandb")))
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()


def in_the_folder(folder):
    metrics, evals = (read_rows(folder / f"{name}.jsonl") for name in ("metrics", "evals"))
    points = [(key, row["step"], row[key]) for row in metrics for key in row if key != "step"]
    return sorted(points + [(f"eval/{figure_name(r)}", r["step"], r["value"]) for r in evals])


def in_tensorboard(folder):
    events = EventAccumulator(str(folder / "tensorboard"), {"scalars": 0}).Reload()
    tags = events.Tags()["scalars"]
    return sorted((tag, each.step, each.value) for tag in tags for each in events.Scalars(tag))


def in_wandb(folder):
    """Its log is in LevelDB's format: blocks of 32 KiB, with a header of 7 bytes for each piece."""
    from wandb.proto.wandb_internal_pb2 import Record

    points, ids = [], set()
    for file in folder.glob("wandb/offline-run-*/*.wandb"):
        content, at, pieces = file.read_bytes(), 7, b""
        while at < len(content):
            at += -at % 2**15 if -at % 2**15 < 7 else 0
            size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
            pieces += content[at + 7 : (at := at + 7 + size)]
            if kind in (1, 4):  # whole, or the last piece
                record, pieces = Record.FromString(pieces), b""
                ids |= {record.run.run_id} - {""}
                row = {
                    e.key or e.nested_key[0]: json.loads(e.value_json) for e in record.history.item
                }
                points += [
                    (k, row["step"], x) for k, x in row.items() if k != "step" and k[0] != "_"
                ]
    return sorted(points), ids


def assert_same(points, expected):
    assert [point[:2] for point in points] == [point[:2] for point in expected]
    assert [point[2] for point in points] == pytest.approx([p[2] for p in expected], rel=1e-6)


def test_both_get_every_figure_once_as_one_run_across_resumes(tmp_path):
    settings = ["steps=8", "checkpoint.eval.every=2", "checkpoint.dump.every=null"]
    fit(debug_config(tmp_path, *settings, "stop.every_steps=2"))  # before they were turned on
    with bl.Trainer(debug_config(tmp_path, *settings, *BOTH)) as trainer:
        [trainer.step() for _ in range(3)]  # and the last of these is trained again
        assert ("eval/validation/python_code/loss", 4) in [p[:2] for p in in_tensorboard(tmp_path)]
    fit(debug_config(tmp_path, *settings, *BOTH))
    folder = RunFolder(tmp_path)
    folder.record(folder.evals, [LATE], ("step", "task", "metric"))
    publish(folder)

    def repeatable(points):
        return [
            p for p in points if p[1] != 5 or p[0] not in ("tokens_per_second", "mfu", "memory_gib")
        ]

    expected, (sent, ids) = repeatable(in_the_folder(tmp_path)), in_wandb(tmp_path)
    assert ("eval/late/acc", 2, 0.25) in expected and len(ids) == 1
    assert_same(repeatable(in_tensorboard(tmp_path)), expected)
    assert_same(repeatable(sent), expected)


def test_a_row_that_finds_the_tracker_taken_is_sent_by_its_holder(tmp_path):
    fit(debug_config(tmp_path, "steps=2", BOTH[0]))
    [holder] = trackers_of(folder := RunFolder(tmp_path))
    holder.send()
    folder.record(folder.evals, [LATE], ("step", "task", "metric"))
    publish(folder)
    assert ("eval/late/acc", 2, 0.25) not in in_tensorboard(tmp_path)
    holder.finish()
    assert_same(in_tensorboard(tmp_path), in_the_folder(tmp_path))


@pytest.mark.slow
def test_an_evaluation_that_outlives_the_trainer_sends_its_own_rows(tmp_path):
    fit(debug_config(tmp_path, "steps=2", "eval=none", *BOTH))
    run_app("eval", f"model_path={tmp_path}", f"dump_dir={tmp_path}")
    assert_same(in_tensorboard(tmp_path), in_the_folder(tmp_path))
    assert_same(in_wandb(tmp_path)[0], in_the_folder(tmp_path))
    assert "validation/python_code/loss" in (tmp_path / "report.html").read_text()


def test_a_tracker_that_fails_costs_a_warning_and_catches_up_later(tmp_path, capsys):
    (tmp_path / "tensorboard").write_text("in the way")
    fit(debug_config(tmp_path, "steps=2", "eval=none", BOTH[0]))
    assert capsys.readouterr().out.count("tensorboard failed") == 1
    (tmp_path / "tensorboard").unlink()
    fit(debug_config(tmp_path, "steps=2", "eval=none", BOTH[0]))
    assert_same(in_tensorboard(tmp_path), in_the_folder(tmp_path))


def test_tensorboard_shows_one_value_for_a_step_that_came_out_differently(tmp_path):
    folder = RunFolder(tmp_path)
    folder.logs.mkdir()
    folder.config.write_text("logging: {tensorboard: true}")

    def train(steps, loss):
        folder.rewind(steps[0] - 1)
        append_rows(folder.metrics, [{"step": step, "loss": loss} for step in steps])
        trackers_of(folder)[0].finish()

    train(range(1, 7), loss=1.0)
    train(range(4, 6), loss=2.0)
    folder.record(folder.evals, [LATE], ("step",))  # It must not hide the later steps.
    trackers_of(folder)[0].finish()
    train(range(6, 8), loss=1.0)  # Step 6 is as it first was, but has been hidden since.

    events = plugin_event_accumulator.EventAccumulator(str(folder.tensorboard)).Reload()
    shown = [(each.step, each.tensor_proto.float_val[0]) for each in events.Tensors("loss")]
    assert shown == [(row["step"], row["loss"]) for row in read_rows(folder.metrics)]
    assert [each.step for each in events.Tensors("eval/late/acc")] == [2]
