import pytest

from bytelatent.commands.model_commands import export
from bytelatent.config.commands import ExportCommand
from tests.helpers import fit
from tests.posttrain.runs import tiny


def trained_and_exported(folder, shape):
    fit(tiny("sft", folder / "run", f"{shape} data.tokenizer.name=bytes steps=20 optim.lr=1e-2"))
    export(ExportCommand(model_path=f"{folder}/run", out=f"{folder}/model", verify=False))
    return folder / "model"


@pytest.fixture(scope="session")
def student(tmp_path_factory):
    """A small chat model on bytes, as a Hugging Face folder. Its run lies beside it."""
    return trained_and_exported(tmp_path_factory.mktemp("student"), "model.dim=32 model.n_layers=2")


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """The same, but wider and deeper."""
    return trained_and_exported(tmp_path_factory.mktemp("teacher"), "model.dim=48 model.n_layers=3")
