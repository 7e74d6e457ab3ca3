"""The runs that a --multirun command stands for."""

import hashlib
import itertools
import re
from collections.abc import Sequence

from hydra.core.override_parser.types import Glob

from bytelatent.config.compose import load_run
from bytelatent.config.file_names import restored_text
from bytelatent.config.overrides import keeping_text, parse
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError

_LONGEST_LABEL = 120


def load_sweep(arguments: Sequence[str]) -> list[RunConfig]:
    """The configs that --multirun would run. Each one's folder is named for its swept values."""
    configs = []
    for choice in itertools.product(*map(_axis, arguments)):
        swept = sorted(argument.lstrip("+") for argument, is_swept in choice if is_swept)
        configs.append(load_run([argument for argument, _ in choice], _label(",".join(swept))))
    return list({config.dump_dir: config for config in configs}.values())


def _axis(argument: str) -> list[tuple[str, bool]]:
    """The overrides that an argument stands for, each with whether it is swept."""
    if argument.lstrip("+").startswith("experiment=") and "," not in argument:
        return [(argument, False)]  # a file's path, perhaps, which Hydra could not parse
    override = parse(keeping_text(RunConfig, argument))
    if not override.is_sweep_override():
        return [(argument, False)]
    is_listed = override.is_discrete_sweep() and not isinstance(override.value(), Glob)
    if not is_listed or not (values := list(override.sweep_string_iterator())):
        raise UserError(f"{argument} lists no values. Write them as a,b,c or as range(1,4).")
    return [(f"{override.get_key_element()}={value}", True) for value in values]


def _label(swept: str) -> str:
    """A folder name that no other values give."""
    swept = restored_text(swept)
    label = re.sub(r"[^\w.,=+-]", "_", swept)[:_LONGEST_LABEL]
    return label if label == swept else f"{label}-{hashlib.sha256(swept.encode()).hexdigest()[:8]}"
