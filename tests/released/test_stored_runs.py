"""Each folder here was written by a release, and every later one must open it whole.

Never make one anew. It holds a run stopped at step 3 of 6, its data, and the losses that follow.
"""

import json
import shutil
from pathlib import Path

import pytest

import bytelatent as bl
from bytelatent.pretrained.export import export
from bytelatent.pretrained.locate import locate
from tests.helpers import column, fit, on_ranks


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


def test_its_config_still_starts_the_same_run(expected):
    fit(bl.load_config(["+experiment=run/config.yaml", "dump_dir=again", "stop.every_steps=null"]))
    assert column("again") == pytest.approx(expected["losses"], abs=1e-5)
