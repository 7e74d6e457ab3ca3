"""Plugin files for the tests, and the settings that turn the examples on."""

from tests.helpers import ROOT

EXAMPLES = ROOT / "examples"
SETTINGS = {
    "lion": ["optim.name=lion", "optim.lr=1e-3"],
    "gated_recurrence": ["model.mixers=[gated_recurrence,attention]"],
    "focal": ["objective.name=focal", "objective.options.gamma=1.5"],
    "weight_drift": ["callbacks=[weight_drift]"],
}
OPENING = (
    "import torch\nimport torch.nn.functional as F\nfrom torch import nn\nimport bytelatent as bl\n"
)


def example(name):
    return [f"plugins=[{EXAMPLES / name}.py]", *SETTINGS[name]]


def all_examples(folder=EXAMPLES):
    files = ",".join(f"{folder / name}.py" for name in SETTINGS)
    return [f"plugins=[{files}]", *(each for settings in SETTINGS.values() for each in settings)]


def plugin(folder, source, name="idea.py"):
    """Writes the file, and returns the override that names it."""
    (folder / name).write_text(OPENING + source)
    return f"plugins=[{folder / name}]"
