"""A run replaces only its own files, and says beforehand what will go."""

import json
import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import bytelatent as bl
from bytelatent.checkpoint.config import CheckpointConfig
from bytelatent.checkpoint.store import CheckpointStore
from bytelatent.core.errors import UserError
from bytelatent.run.preflight import preflight
from bytelatent.system.files import read_rows
from tests.helpers import column, debug_config, digest, fit, run_app, saved_steps

QUICK = ["eval=none", "data.load_async=false", "steps=8", "data.seq_len=16"]
QUICK += ["data.global_batch_size=2", "model={dim:16,n_layers:1,n_heads:2,n_kv_heads:1,ffn_dim:16}"]
QUICK += ["checkpoint={dump:{every:2,keep:0},eval:{every:null}}"]
OUR_NAMES = [
    *("config.yaml", "environment.json", "report.html", "attention.json"),
    *(f"{name}.jsonl" for name in ("metrics", "evals", "samples", "rollouts", "probes", "changes")),
    *("checkpoints/model.pt", "tensorboard/events", "profiling/trace.json"),
    *("logs/rank0.log", "logs/failures.log", "logs/local.log"),
]


def quick(folder, *overrides):
    return debug_config(folder, *QUICK, *overrides)


def write(path, text='{"step": 7}\n'):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture(scope="module")
def stopped_run(tmp_path_factory):
    fit(quick(folder := tmp_path_factory.mktemp("stopped"), "stop.every_steps=4"))
    return folder


@pytest.fixture
def run(stopped_run, tmp_path):
    """At step 4 of 8, with the checkpoints of steps 2 and 4."""
    return shutil.copytree(stopped_run, tmp_path / "run")


@pytest.mark.parametrize("name", OUR_NAMES)
def test_a_folder_with_a_users_file_under_one_of_our_names_is_refused(name, tmp_path):
    write(tmp_path / name)
    before = digest(tmp_path)
    with pytest.raises(UserError, match=f"would overwrite its .*{name.partition('/')[0]}"):
        fit(quick(tmp_path))
    assert digest(tmp_path) == before


def test_other_files_and_a_linked_empty_folder_do_not_stop_a_run(tmp_path):
    write(tmp_path / "run/notes.txt")
    write(tmp_path / "run/logs/slurm-1.out")
    (tmp_path / "large_disk").mkdir()
    (tmp_path / "run/checkpoints").symlink_to(tmp_path / "large_disk")
    before = digest(tmp_path)
    fit(quick(tmp_path / "run", "steps=2"))
    assert digest(tmp_path).items() >= before.items()
    assert (tmp_path / "large_disk/0000000002").is_dir()


def test_a_users_table_in_a_runs_folder_stops_the_resume(run):
    write(run / "samples.jsonl", '{"text": "mine"}\n')
    before = digest(run)
    with pytest.raises(UserError, match=r"samples\.jsonl, line 1 has no step"):
        fit(quick(run))
    assert digest(run) == before


def test_a_page_that_is_no_report_of_ours_stays(run):
    bl.Report(run).save()  # Ours is replaced.
    write(run / "report.html", "mine")
    fit(quick(run))
    with pytest.raises(UserError, match="not a report of ours"):
        bl.Report(run).save()
    assert (run / "report.html").read_text() == "mine"


@pytest.mark.parametrize("is_released", [False, True])
def test_a_run_whose_checkpoints_are_away_is_refused(is_released, run, tmp_path):
    if is_released:  # Only the log of such a run tells that it has saved.
        (run / "logs/.saved").unlink()
    (run / "checkpoints").rename(tmp_path / "away")
    before = digest(run)
    with pytest.raises(UserError, match=r"saved step 4, but .* has no checkpoint now"):
        fit(quick(run))
    assert digest(run) == before

    (run / "checkpoints").symlink_to(tmp_path / "away")
    fit(quick(run))
    assert column(run, "step") == list(range(1, 9))


def test_a_run_that_never_saved_starts_again_and_keeps_its_rows(tmp_path):
    with bl.Trainer(quick(tmp_path)) as trainer:
        first = trainer.step()
    fit(quick(tmp_path, "steps=2"))
    assert column(tmp_path, "step") == [1, 2]
    assert read_rows(tmp_path / "logs/rewound/metrics.jsonl") == [first]


def test_going_back_to_an_earlier_checkpoint_is_announced(run, capsys):
    shutil.rmtree(run / "checkpoints/0000000004")
    fit(quick(run))
    assert "checkpoint of step 4 is gone" in capsys.readouterr().out
    assert [row["step"] for row in read_rows(run / "logs/rewound/metrics.jsonl")] == [3, 4]


@pytest.mark.parametrize(
    ("change", "lost"),
    [("dump.keep=1", "2, 4"), ("dump.keep=3", "2"), ("dump={every:4,keep:1}", "4")],
)
def test_a_new_rule_names_the_checkpoints_that_it_drops(change, lost, run):
    with pytest.raises(UserError, match=f"checkpoints of steps {lost}, which would be deleted"):
        preflight(quick(run, f"checkpoint.{change}"), 1)


def test_a_rule_that_drops_nothing_needs_no_consent(run):
    assert preflight(quick(run, "checkpoint.dump.keep=4"), 1).changes == []


def test_an_accepted_rule_is_recorded_and_spares_what_a_user_has_touched(run, tmp_path, capsys):
    notes = write(run / "checkpoints/0000000002/notes.txt")
    moved = (run / "checkpoints/0000000004").rename(tmp_path / "moved")
    (run / "checkpoints/0000000004").symlink_to(moved)
    before = digest(moved)
    fit(quick(run, "checkpoint.dump.keep=1", "resume.accept_changes=true"))

    printed = capsys.readouterr().out
    assert "steps 2, 4 are no longer kept" in printed and printed.count("notes.txt") == 1
    assert [row["key"] for row in read_rows(run / "changes.jsonl")] == ["checkpoint.dump.keep"]
    assert sorted(path.name[-1] for path in (run / "checkpoints").iterdir()) == ["2", "8"]
    assert notes.exists() and digest(moved) == before


def test_a_link_that_a_release_left_unfinished_is_removed_without_its_target(run, tmp_path):
    target = write(tmp_path / "kept/weights")
    (run / "checkpoints/.0000000001.unfinished").symlink_to(target.parent)
    fit(quick(run))
    assert target.exists() and not list((run / "checkpoints").glob(".*"))


@pytest.mark.parametrize("files_moved", [0, 1, 3])
def test_a_kill_while_an_object_store_renames_the_first_checkpoint(
    files_moved, stopped_run, tmp_path, monkeypatch
):
    class Killed(BaseException):
        pass

    def rename_file_by_file(unfinished, target, rename=Path.rename):
        if unfinished.is_file():
            return rename(unfinished, target)
        target.mkdir()
        for file in sorted(unfinished.iterdir())[:files_moved]:
            shutil.move(file, target)
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "rename", rename_file_by_file)
        fit(quick(tmp_path))
    assert CheckpointStore(tmp_path / "checkpoints").steps() == []
    fit(quick(tmp_path, "stop.every_steps=4"))
    assert column(tmp_path) == column(stopped_run) and saved_steps(tmp_path) == [2, 4]


def test_rows_that_are_lost_are_named(run, capsys):
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(lines[:2]) + lines[2][:30])
    fit(quick(run))
    assert "lost the rows of steps 3 to 4" in capsys.readouterr().out
    assert "lost the rows" in (run / "logs/rank0.log").read_text()
    assert column(run, "step") == [1, 2, 5, 6, 7, 8]


def test_a_moved_runs_config_resumes_it_where_it_lies(run, stopped_run):
    moved = run.rename(run.with_name("costs ${5}"))
    experiment = f"+experiment={moved / 'config.yaml'}"
    assert bl.load_config([experiment]).dump_dir == str(moved)
    assert bl.load_config([experiment, "name=b"]).dump_dir == str(stopped_run.parent / "b")
    fit(bl.load_config([experiment]))
    assert saved_steps(moved) == [2, 4, 6, 8] and saved_steps(stopped_run) == [2, 4]


def test_a_log_without_room_ends_the_run_with_its_name(run, capsys):
    (run / "logs/rank0.log").unlink()
    (run / "logs/rank0.log").symlink_to("/dev/full")
    with pytest.raises(UserError, match=r"rank0\.log: No space left on device\. Make room"):
        fit(quick(run))
    assert "Logging error" not in capsys.readouterr().err


def test_a_name_that_is_too_long_is_a_users_mistake(tmp_path):
    result = run_app("train", "+experiment=debug", f"name={'x' * 300}", cwd=tmp_path, status=2)
    assert "Choose a shorter name" in result.stderr and not any(tmp_path.iterdir())


def test_survivors_at_the_end_are_those_that_pruning_step_by_step_leaves():
    choose = random.Random(0).choice
    for _ in range(200):
        rules = [{"every": choose([None, 1, 2, 3, 5]), "keep": choose(range(4))} for _ in "ab"]
        config = CheckpointConfig(dump=rules[0], eval=rules[1])
        today, last = sorted({choose(range(1, 12)) for _ in range(4)}), choose(range(12, 25))
        kept = config.survivors(today)
        for step in filter(config.is_due, range(today[-1] + 1, last + 1)):
            kept = config.survivors([*kept, step])
        assert config.survivors_at(last, today) == kept & set(today)


@pytest.mark.parametrize("seed", range(5))
def test_no_order_of_stops_moves_and_resumes_changes_a_users_file(seed, tmp_path):
    chance, folder, mine = random.Random(seed), tmp_path / "run0", set()
    names = [*OUR_NAMES, "notes.txt", "checkpoints/0000000002/notes.txt", "logs/notes.txt"]
    for turn in range(1, 13):
        checkpoints, away = folder / "checkpoints", folder / "away"
        action = chance.choice(["train"] * 4 + ["write", "write", "tidy", "move", "hide"])
        if action == "train":
            keep = f"checkpoint.dump.keep={chance.choice([0, 1])}"
            consent = f"resume.accept_changes={chance.choice(['true', 'false'])}"
            with suppress(UserError):
                fit(quick(folder, f"stop.every_steps={chance.choice([1, 3])}", keep, consent))
        elif action == "write":
            # A run cannot tell a line of a user's in its log, or its config, from its own.
            is_a_run = (folder / "environment.json").exists()
            name = chance.choice([n for n in names if not (is_a_run and n.endswith(".log"))])
            if not (folder / name).exists():
                write(folder / name, json.dumps({"mine": True}) + "\n")
                mine.add(name)
        elif action == "tidy" and mine:
            mine.remove(name := chance.choice(sorted(mine)))
            (folder / name).unlink()
        elif action == "move" and folder.exists():
            folder = folder.rename(tmp_path / f"run{turn}")
        elif action == "hide" and checkpoints.exists() != away.exists():
            old, new = (checkpoints, away) if checkpoints.exists() else (away, checkpoints)
            old.rename(new)
            mine = {name.replace(f"{old.name}/", f"{new.name}/") for name in mine}
        assert all(read_rows(folder / name) == [{"mine": True}] for name in mine), (turn, action)
