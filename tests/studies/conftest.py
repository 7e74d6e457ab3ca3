import pytest

from tests.helpers import debug_config, fit

BRIEFLY = ("eval=none", "data.load_async=false")


@pytest.fixture(scope="session")
def parent(tmp_path_factory):
    """Twelve steps, with every fourth kept. Tests that change it work on a copy."""
    folder = tmp_path_factory.mktemp("runs") / "parent"
    saves = "checkpoint={dump:{every:4,keep:0},eval:{every:null}}"
    fit(debug_config(folder, *BRIEFLY, "steps=12", saves, "logging.position_freq=5"))
    return folder
