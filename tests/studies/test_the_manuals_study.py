import re

import pytest

import bytelatent as bl
from tests.helpers import ROOT, run_here
from tests.manual.test_commands import commands_of

_LENGTHS = re.compile(r"(steps?|every|limit)=(\d+)00$")


def shrunk(argument):
    """A hundredth of the steps, and a ladder of six."""
    argument = _LENGTHS.sub(r"\1=\2", argument)
    argument = re.sub(r"^flops=.*", "flops=2e9,6e9", argument)
    return re.sub(r"^model.dim=.*,.*", "model.dim=16,32,48", argument)


@pytest.mark.slow
def test_the_study_runs_from_its_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for _, app, arguments in commands_of(ROOT / "docs/study.md"):
        briefly = ["eval.validation.max_steps=4"] if app in ("train", "eval") else []
        run_here(app, *map(shrunk, arguments), *briefly)
    assert "so the law is off by" in capsys.readouterr().err
    table = bl.Report("runs/study").table
    assert len(table) == 6 + 5 and set(table["state"]) == {"finished"}
    assert table.loc["anneal", "step"] == 8 and table.loc["long", "model.max_seqlen"] == 512
    assert "anneal_prose" in (tmp_path / "study.html").read_text()
