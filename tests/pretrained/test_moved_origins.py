"""A run follows its base or its reference to another path."""

import shutil

import pytest
import torch

import bytelatent as bl
from tests.helpers import column, fit
from tests.posttrain.runs import tiny
from tests.pretrained.families import TOKENS

BRIEFLY = "steps=3 data.seq_len=64 data.load_async=false"


@pytest.fixture(scope="module")
def origins(tmp_path_factory):
    """A run at step 1, and the same run once it has gone on."""
    folder = tmp_path_factory.mktemp("origins")
    settings = "steps=2 stop.every_steps=1 checkpoint.dump.keep=0 data.load_async=false"
    fit(tiny("debug", folder / "later", settings))
    shutil.copytree(folder / "later", folder / "first")
    fit(tiny("debug", folder / "later", settings))
    return folder


@pytest.mark.parametrize(
    ("experiment", "settings"),
    [
        ("sft", "lora.rank=2 init_from={path}"),
        ("dpo", "init_from={path}"),
        ("dpo", "init_from={origins}/later objective.reference={path}"),
    ],
)
def test_a_run_goes_on_with_the_new_path(experiment, settings, origins, tmp_path):
    def config(name, path, more=""):
        own = settings.format(path=path, origins=origins)
        return tiny(experiment, tmp_path / name, f"{BRIEFLY} {own} {more}")

    shutil.copytree(origins / "first", old := tmp_path / "old")
    fit(config("unbroken", old))
    expected = bl.load(tmp_path / "unbroken").logits(TOKENS % 256)
    fit(config("run", old, "stop.every_steps=1"))
    shutil.rmtree(old)
    # There, the checkpoint that it began with is no longer the newest.
    fit(config("run", origins / "later"))
    assert column(tmp_path / "run") == column(tmp_path / "unbroken")
    assert torch.equal(bl.load(tmp_path / "run").logits(TOKENS % 256), expected)


def test_each_refusal_gives_a_remedy_that_works(origins, tmp_path):
    def config(path):
        settings = f"{BRIEFLY} lora.rank=2 stop.every_steps=1 init_from={path}"
        return tiny("sft", tmp_path / "run", settings)

    shutil.copytree(origins / "first", old := tmp_path / "old")
    fit(config(old))
    old.rename(new := tmp_path / "new")
    other = origins / "later/checkpoints/0000000002"
    for path, cause in [(old, "not there"), (other, "other weights"), (tmp_path / "x", "no model")]:
        with pytest.raises(bl.UserError, match=f"{cause}.*Set init_from to where they are"):
            bl.Trainer(config(path))
    with pytest.raises(bl.UserError, match="Put them back there, or a link to them"):
        bl.load(tmp_path / "run")
    old.symlink_to(new)
    assert bl.load(tmp_path / "run").logits([[5]]).isfinite().all()
