"""The runs that a --multirun command stands for."""

import hashlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from bytelatent.config.compose import load_config
from bytelatent.config.overrides import parse
from bytelatent.config.schema import RunConfig

_LONGEST_LABEL = 120


def expand(arguments: Sequence[str]) -> list[RunConfig]:
    """Validates every run before any starts. Each one's folder is named for its swept values."""
    axes = []
    for argument in arguments:
        override = parse(argument)
        if override.is_sweep_override():
            key = override.get_key_element()
            axes.append([(f"{key}={value}", True) for value in override.sweep_string_iterator()])
        else:
            axes.append([(argument, False)])
    configs = []
    for choice in itertools.product(*axes):
        config = load_config([argument for argument, _ in choice])
        swept = sorted(argument.lstrip("+") for argument, is_swept in choice if is_swept)
        folder = Path(config.dump_dir, _label(",".join(swept)))
        configs.append(config.model_copy(update={"dump_dir": str(folder)}))
    return configs


def _label(swept: str) -> str:
    """A folder name that no other values give."""
    label = re.sub(r"[^\w.,=+-]", "_", swept)[:_LONGEST_LABEL]
    return label if label == swept else f"{label}-{hashlib.sha256(swept.encode()).hexdigest()[:8]}"
