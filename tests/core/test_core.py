import subprocess
import sys

import pytest

from bytelatent.core.errors import UserError
from bytelatent.core.seeds import derive_seed
from bytelatent.system.files import append_rows, read_rows, replacing
from bytelatent.system.run_folder import RunFolder
from tests.helpers import ROOT


def test_seeds_are_pinned():
    assert derive_seed(42, "init", "embedding.weight") == 8016221377890089960
    assert derive_seed(1, "a", "bc") != derive_seed(1, "ab", "c")


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_only_a_torn_last_row_is_passed_over(tmp_path):
    (path := tmp_path / "rows").write_text('{"step": 1}\n{"st')
    assert read_rows(path) == [{"step": 1}]
    path.write_text('{"st\n{"step": 2}\n')
    with pytest.raises(UserError, match="line 1"):
        read_rows(path)


def test_rows_are_strict_json(tmp_path):
    append_rows(tmp_path / "rows", [{"loss": float("nan")}])
    assert (tmp_path / "rows").read_text() == '{"loss": null}\n'


def test_results_that_come_late_or_twice_stand_once_and_in_order(tmp_path):
    folder = RunFolder(tmp_path)
    for step, value in [(20, 1), (10, 2), (20, 3)]:
        folder.record(folder.evals, [{"step": step, "value": value}], ("step",))
    assert read_rows(folder.evals) == [{"step": 10, "value": 2}, {"step": 20, "value": 3}]


def test_importing_changes_no_global_state_and_configs_need_no_torch():
    script = """
import logging, os, signal, sys
def state():
    return dict(os.environ), logging.root.handlers[:], signal.getsignal(signal.SIGINT)
before = state()
import bytelatent as bl
bl.load_config(["+experiment=large_lm"])
assert "torch" not in sys.modules and state() == before
import torch, torch._dynamo
before, noise = state(), torch.get_rng_state()
[getattr(bl, name) for name in bl.__all__]
assert state() == before and torch.equal(noise, torch.get_rng_state())
assert not torch.distributed.is_initialized()
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
