"""From the `objective` section to the objective that is registered under its name."""

import inspect
from typing import Any

from bytelatent.core.built_ins import OBJECTIVES
from bytelatent.core.errors import UserError
from bytelatent.core.protocols import Objective
from bytelatent.core.registry import check_options
from bytelatent.objectives.config import ObjectiveConfig


def build_objective(config: ObjectiveConfig, **offered: Any) -> Objective:
    """Its constructor gets the options, and whichever it names of `config` and the `offered`."""
    construct = OBJECTIVES.find(config.name, "objective.name")
    wanted = inspect.signature(construct).parameters
    arguments = {
        key: value for key, value in {"config": config, **offered}.items() if key in wanted
    }
    arguments |= getattr(config, "options", {})
    check_options(construct, "objective.options", **arguments)
    objective = construct(**arguments)
    for needed in ("weights", "counts", "sums"):
        if getattr(type(objective), needed, None) is getattr(Objective, needed):
            raise UserError(f"The objective {config.name} needs its own `{needed}`.")
    return objective
