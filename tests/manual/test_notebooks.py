"""In a real kernel."""

import json
import shutil

import nbclient
import nbformat
import pytest
from jupyter_client.manager import start_new_kernel

from tests.helpers import ROOT, column, wait_until

pytestmark = pytest.mark.slow
# What each must show, among other things.
SHOWN = {
    "1_train_and_inspect": ["<progress", "step 100  loss", "image/png", "layers.3", "<iframe"],
    "2_your_own_parts": ["baseline", "gated", "focal", "validation/bits_per_byte"],
    "3_a_sweep": ["<progress", "finished", "/ N^", "Scaling law"],
}


@pytest.fixture(autouse=True)
def checkout_on_the_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("MPLBACKEND")


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_a_notebook_runs(path, tmp_path):
    notebook = nbformat.read(shutil.copy(path, tmp_path), as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [words for words in SHOWN[path.stem] if words not in json.dumps(outputs)] == []
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []


@pytest.mark.parametrize("work", ["trainer.fit()", "while True: trainer.step()"])
def test_an_interrupted_cell_leaves_a_trainer_that_goes_on(work, tmp_path, finished_run):
    manager, client = start_new_kernel(cwd=str(tmp_path))
    start = """
import pathlib, time
import bytelatent as bl
class Slow(bl.Callback):
    def after_step(self, loop):
        if loop.step == 3:
            pathlib.Path("now").touch()
            time.sleep(2)
trainer = bl.Trainer(bl.load_config(["+experiment=debug"]), callbacks=[Slow()])
"""
    try:
        assert client.execute(start, reply=True, timeout=200)["content"]["status"] == "ok"
        client.execute(work, stop_on_error=False)
        wait_until((tmp_path / "now").exists)
        manager.interrupt_kernel()
        assert client.get_shell_msg(timeout=200)["content"]["ename"] == "KeyboardInterrupt"
        assert len(column(tmp_path / "runs/debug")) < 20
        assert client.execute("trainer.fit()", reply=True, timeout=200)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert column(tmp_path / "runs/debug") == column(finished_run.path)
