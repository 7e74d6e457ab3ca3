import importlib
import os
import sys

import pytest
import torch

import bytelatent as bl
from bytelatent.core.built_ins import PARTS
from bytelatent.core.registry import IMPORTED_FILES
from bytelatent.pretrained.export import export
from bytelatent.pretrained.locate import locate
from tests.helpers import (
    assert_same_training,
    column,
    debug_config,
    losses_and_gradients,
    on_ranks,
    run_app,
)

FILE = """
import torch
from torch import nn

import bytelatent as bl

@bl.register_part("gated")
class Gated(bl.Attention):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.gate = nn.Linear(config.dim, config.n_heads)

    def forward(self, x, rotation, attend, borrowed):
        gated = lambda *inputs: attend(*inputs) * self.gate(x).sigmoid()[..., None]
        return super().forward(x, rotation, gated, borrowed)

@bl.register_part("scaled")
class Scaled(bl.FeedForward):
    def __init__(self, config, width):
        super().__init__(config, width)
        self.scale = nn.Parameter(torch.full([config.dim], 0.5))
        self.register_buffer("two", torch.tensor([2.0]))

    def forward(self, x, traffic=None):
        y, load = super().forward(x, traffic)
        return y * self.scale * self.two, load

@bl.register_part("scalar")
class Scalar(bl.FeedForward):
    def __init__(self, config, width):
        super().__init__(config, width)
        self.scale = nn.Parameter(torch.ones(()))
"""
BOTH = ["model.attention_part=gated", "model.feed_forward_part=scaled", "data.batch_size=4"]


@pytest.fixture
def file(tmp_path, monkeypatch):
    """Imported, as in a notebook."""
    (tmp_path / "ideas.py").write_text(FILE)
    monkeypatch.setattr(PARTS, "own", {})
    monkeypatch.setenv(IMPORTED_FILES, "")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("ideas")
    yield tmp_path / "ideas.py"
    del sys.modules["ideas"]


def test_a_part_starts_as_its_constructor_says_and_the_rest_as_ever(file, tmp_path, finished_run):
    with bl.Trainer(debug_config(tmp_path / "run", "model.feed_forward_part=scaled")) as trainer:
        assert trainer.step()["loss"] == column(finished_run.path)[0]
        assert trainer.model.layers["2"].feed_forward.scale.grad.abs().max() > 0


@pytest.mark.slow
def test_other_processes_find_the_parts_and_train_alike(file, tmp_path):
    expected = losses_and_gradients(debug_config(tmp_path / "one", *BOTH), 3)
    actual = on_ranks(2, losses_and_gradients, debug_config(tmp_path / "two", *BOTH), 3)
    assert_same_training(actual[0], expected)
    assert not torch.equal(*(expected[1][f"layers.{n}.attention.gate.bias"] for n in (0, 1)))


def test_a_checkpoint_names_its_parts_and_never_their_file(file, tmp_path):
    run = bl.Trainer(debug_config(tmp_path / "run", *BOTH, "steps=3", "probe_freq=1")).fit()
    assert not any(b"ideas" in each.read_bytes() for each in run.path.glob("checkpoints/*/*.json"))
    model, tokens = bl.load(run.path), [1, 104]
    for _ in range(6):
        tokens.append(int(model.logits([tokens])[0, -1].argmax()))
    assert model.generate(["d"], max_new_tokens=6) == [model._model.tokenizer.decode(tokens[2:])]
    with pytest.raises(bl.UserError, match="attention_part"):
        export(locate(run.path), tmp_path / "out", "fp32", 1e9, check=False)
    assert os.environ[IMPORTED_FILES] == str(file)
    asked = "generate", f"model_path={run.path}", "prompt=d"
    refusal = run_app(*asked, env={IMPORTED_FILES: ""}, status=2).stderr
    assert "name that file in the variable BYTELATENT_PARTS" in refusal


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("attention_part=gate", "Did you mean gated"),
        ("attention_part=scaled", "not a subclass of Attention"),
        ("feed_forward_part=scalar", r"scale must have .* the shape \[1]"),
    ],
)
def test_a_part_that_cannot_work_is_refused(file, tmp_path, setting, message):
    with pytest.raises(bl.UserError, match=message):
        bl.Trainer(debug_config(tmp_path / "run", f"model.{setting}"))
