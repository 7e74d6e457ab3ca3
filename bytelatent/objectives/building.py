"""From the `objective` section to the objective that is registered under its name."""

import inspect
from typing import TYPE_CHECKING

from bytelatent.core.built_ins import OBJECTIVES
from bytelatent.core.errors import UserError
from bytelatent.core.protocols import Objective
from bytelatent.core.registry import check_options
from bytelatent.objectives.config import ObjectiveConfig

if TYPE_CHECKING:
    from bytelatent.data.tokenizers import Tokenizer
    from bytelatent.models.config import ModelConfig


def build_objective(
    config: ObjectiveConfig, model_config: "ModelConfig", tokenizer: "Tokenizer", seed: int
) -> Objective:
    """Its constructor gets the options, and whichever of these four arguments it names."""
    offered = {"config": config, "model_config": model_config, "tokenizer": tokenizer, "seed": seed}
    construct = OBJECTIVES.find(config.name, "objective.name")
    wanted = inspect.signature(construct).parameters
    arguments = {name: offered[name] for name in offered if name in wanted}
    arguments |= getattr(config, "options", {})
    check_options(construct, "objective.options", **arguments)
    objective = construct(**arguments)
    for needed in ("weights", "counts", "sums"):
        found = getattr(objective, needed, None)
        if found is None or getattr(found, "__func__", found) is getattr(Objective, needed, None):
            raise UserError(f"The objective {config.name} needs its own `{needed}`.")
    return objective
