import pytest

from bytelatent.commands.model_commands import export
from bytelatent.config.commands import ExportCommand
from tests.helpers import fit
from tests.posttrain.runs import tiny


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A small chat model on bytes, as a Hugging Face folder. It answers with numbers."""
    folder = tmp_path_factory.mktemp("base")
    settings = "model.dim=32 model.n_layers=2 data.tokenizer.name=bytes steps=40 optim.lr=1e-2"
    fit(tiny("sft", folder / "run", settings))
    export(ExportCommand(model_path=f"{folder}/run", out=f"{folder}/model"))
    return folder / "model"
