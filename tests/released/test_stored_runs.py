"""Each folder here was written by a release, and every later one must open it whole.

Never make one anew. It holds a run stopped at step 3 of 6, its data, and the losses that follow.
"""

import json
import shutil
from pathlib import Path

import pytest

import bytelatent as bl
from bytelatent.checkpoint.store import FORMAT_VERSION, Checkpoint, CheckpointStore
from bytelatent.pretrained.export import export, export_checkpoint
from bytelatent.pretrained.locate import locate
from tests.helpers import column, fit, on_ranks, run_here


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_resumes_to_the_losses_of_its_release(expected, ranks):
    here = Path.cwd()
    places = [f"dump_dir='{here}/run'", f"data.root_dir='{here}'"]
    config = bl.load_config(["+experiment=run/config.yaml", *places])
    fit(config) if ranks == 1 else on_ranks(ranks, fit, config)
    assert column("run") == pytest.approx(expected["losses"], abs=1e-5)
    assert set(bl.Run("run").evals["step"]) == {3, 6}


def test_it_loads_exports_and_is_reported(expected):
    export(locate("run"), Path("exported").absolute(), "fp32", 1e9, check=False)
    for path in ("run", "exported"):
        logits = bl.load(path).logits([[1, 53, 36]])[0, -1, 50:58]
        assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-5)
    assert "Attention entropy" in bl.Report("run").html


def test_the_running_average_and_the_positions_of_version_2_are_read(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "v2", tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())
    logits = bl.load("run", weights="average").logits([[1, 53, 36]])[0, -1, 50:58]
    assert logits.tolist() == pytest.approx(expected["logits_of_average"], abs=1e-5)
    capsys.readouterr()
    run_here("data", "run", "step=3", "json=true")
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert sorted(row["tokens"] for row in rows) == expected["tokens_of_step_3"]


def test_what_is_written_from_it_has_todays_version(expected):
    export_checkpoint(locate("run"), Path("weights").absolute())
    assert Checkpoint(Path("weights")).manifest.format_version == FORMAT_VERSION


def test_each_version_of_the_format_has_a_run():
    for version in range(1, FORMAT_VERSION + 1):
        store = CheckpointStore(Path(__file__).parent / f"v{version}/run/checkpoints")
        assert store[3].manifest.format_version == version


def test_its_config_still_starts_the_same_run(expected):
    fit(bl.load_config(["+experiment=run/config.yaml", "dump_dir=again", "stop.every_steps=null"]))
    assert column("again") == pytest.approx(expected["losses"], abs=1e-5)
