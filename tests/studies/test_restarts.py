import pytest

from bytelatent.launchers.restarts import note_crash
from bytelatent.system.files import read_rows
from bytelatent.system.run_folder import RunFolder
from tests.helpers import ROOT, column, debug_arguments, run_app
from tests.studies.conftest import BRIEFLY


def crashing(steps, marks=None):
    options = f"steps:{steps}" + (f",marks:'{marks}'" if marks else "")
    return [
        f"plugins=['{ROOT}/tests/studies/crashing.py']",
        f"callbacks=[{{name:crash,{options}}}]",
    ]


@pytest.mark.slow
def test_a_local_run_that_is_killed_ends_as_if_it_had_not_been(parent, tmp_path):
    settings = [*BRIEFLY, "steps=12", "checkpoint.dump.every=2", "launcher.max_restarts=1"]
    run_app("train", *debug_arguments(tmp_path / "run", *settings, *crashing([7], tmp_path)))
    assert column(tmp_path / "run") == column(parent)
    assert [row["step"] for row in read_rows(tmp_path / "run/logs/restarts.jsonl")] == [7]


@pytest.mark.slow
def test_a_fault_that_repeats_at_one_step_ends_the_run(tmp_path):
    settings = [*BRIEFLY, "launcher.max_restarts=9", *crashing([3])]
    error = run_app("train", *debug_arguments(tmp_path, *settings), status=1).stderr
    assert "crashed twice at step 3" in error
    assert len(read_rows(tmp_path / "logs/restarts.jsonl")) == 2


def test_the_limit_counts_only_our_own_restarts(tmp_path):
    folder = RunFolder(tmp_path)
    folder.logs.mkdir()

    def crash(step, limit):
        folder.step_under_way.write_text(str(step))
        return note_crash(folder, limit)

    assert [crash(1, None), crash(2, 2), crash(3, None), crash(4, 2)] == [None] * 4
    assert "max_restarts=2 are used up" in crash(5, 2)
    assert "used up" in folder.first_failure()
