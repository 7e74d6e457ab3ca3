"""The Triton kernels, and the trial that a real GPU gives them."""

import logging
import os
import subprocess
import sys

import pytest
import torch

from bytelatent.models.building import on_meta
from bytelatent.models.config import ModelConfig
from bytelatent.models.ops import kernel_trial
from bytelatent.parallel import fusing
from bytelatent.parallel.config import DistributedConfig
from bytelatent.parallel.world import World
from bytelatent.system.gpus import EMULATED_GPU
from tests.helpers import ROOT

pytestmark = pytest.mark.emulated
MODEL = ModelConfig(dim=256, n_layers=1, n_heads=2, ffn_dim=512, vocab_size=260, max_seqlen=64)


def test_the_kernels_have_the_plain_forms_values_in_tritons_interpreter():
    variables = {name: value for name, value in os.environ.items() if name != EMULATED_GPU}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/emulated/interpreted.py"],
        cwd=ROOT,
        env=variables | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_trials_compile_run_and_are_timed_on_cuda(gpu, monkeypatch):
    from bytelatent.models.ops.fused import trial

    monkeypatch.setattr(kernel_trial, "is_emulated", lambda: False)
    monkeypatch.setattr(kernel_trial, "_relative_difference", lambda *_: 0.0)  # It has no values.
    for name, each in trial.trials_for(MODEL, 1, torch.bfloat16, torch.device("cuda")).items():
        with gpu.watch() as seen:
            assert trial.find_fault(each, is_timed=True) is None, name
        kernels = {event.name for event in seen.of_kind("kernel")}
        assert any(kernel.startswith("_") and "_backward" in kernel for kernel in kernels), name


def test_a_kernel_that_fails_its_trial_gives_way_and_says_so(gpu, monkeypatch, caplog):
    faults = {"add_and_norm": None, "swiglu": "it is wrong"}
    monkeypatch.setattr(fusing, "_faults", lambda *_: faults)
    model = on_meta(MODEL)
    with caplog.at_level(logging.WARNING, "bytelatent"):
        fusing.fuse_kernels(
            model, DistributedConfig(compile=True, fuse_kernels=True), World.alone()
        )
    fusion = model.blocks[0].feed_forward.fusion
    assert fusion.swiglu is None and fusion.add_and_norm is not None
    assert "swiglu gives way to the plain form: it is wrong" in caplog.text
