"""The main job's whole life, as a user starts it, at a small size."""

import subprocess
import sys

import pytest

import bytelatent as bl
from bytelatent.core.errors import UserError
from bytelatent.run.preflight import preflight
from bytelatent.system import run_folder
from bytelatent.system.files import read_json, read_rows
from tests.helpers import ROOT, column, saved_steps

pytestmark = pytest.mark.emulated


def test_rank_0_of_64_compiles_trains_saves_evaluates_and_resumes(tmp_path, monkeypatch):
    folder = tmp_path / "run"
    arguments = ["+experiment=large_lm", "+scale=tiny", f"dump_dir={folder}", "steps=4"]
    arguments += ["distributed={compile:true,model_dtype:bf16}", "data.global_batch_size=128"]
    arguments += ["stop.every_steps=2", "checkpoint.eval.every=2", "async_eval_gpus=8"]
    arguments += ["eval.harness.tasks=[]", "eval.prompts=[]", "profiling.run=false"]

    def train(*more):
        emulation = [sys.executable, "-m", "bytelatent.emulation", "--ranks=64"]
        command = [*emulation, "-m", "apps.train", *arguments, *more]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    started = train()
    assert "(emulated), as FSDP 64" in started and "distributed.fuse_kernels=true" in started
    assert {row["step"] for row in read_rows(folder / "evals.jsonl")} == {2}
    assert list(read_json(folder / "attention.json").values()) == ["cudnn"]

    resumed = train("eval.enabled=false")
    assert "Resuming after step 2" in resumed and "uses cudnn, as before" in resumed
    assert column(folder, "step") == [1, 2, 3, 4] and saved_steps(folder)[-1] == 4

    monkeypatch.setattr(run_folder, "is_emulated", lambda: False)
    with pytest.raises(UserError, match="emulated and real results do not mix"):
        preflight(bl.load_config(arguments), 64)
