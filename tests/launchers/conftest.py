import pytest

SABOTAGE = """
import os, signal, time

def sabotage(*_):
    if os.environ["SABOTAGE"] == "hang":
        time.sleep(1000)
    raise RuntimeError("sabotaged")

signal.signal(signal.SIGUSR1, sabotage)
"""


@pytest.fixture
def saboteur(tmp_path):
    """A folder for PYTHONPATH. With it, SIGUSR1 makes a rank raise or hang, as SABOTAGE says."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(SABOTAGE)
    return tmp_path / "site"
