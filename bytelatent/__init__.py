"""A research codebase for training language models.

The names in `__all__` are public. They load on first use, so importing this is instant.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bytelatent.api.job import Job
    from bytelatent.api.language_model import LanguageModel, load
    from bytelatent.api.launching import launch
    from bytelatent.config.compose import load_config
    from bytelatent.config.schema import RunConfig
    from bytelatent.config.sweeps import load_sweep
    from bytelatent.core.batch import Batch
    from bytelatent.core.built_ins import (
        register_callback,
        register_environment,
        register_family,
        register_objective,
        register_optimizer,
        register_part,
        register_reward,
    )
    from bytelatent.core.errors import UserError
    from bytelatent.core.protocols import Objective
    from bytelatent.models.attention import Attention
    from bytelatent.models.feed_forward import FeedForward
    from bytelatent.models.mixers.mixer import Mixer
    from bytelatent.posttrain.environment import Environment
    from bytelatent.pretrained.hf.families import built_in_family
    from bytelatent.pretrained.hf.family import Family, Link
    from bytelatent.reporting.run import Run
    from bytelatent.run.report import Report
    from bytelatent.run.trainer import Trainer
    from bytelatent.train.loop import Callback

__version__ = "0.1.0"
__all__ = [
    "Attention",
    "Batch",
    "Callback",
    "Environment",
    "Family",
    "FeedForward",
    "Job",
    "LanguageModel",
    "Link",
    "Mixer",
    "Objective",
    "Report",
    "Run",
    "RunConfig",
    "Trainer",
    "UserError",
    "built_in_family",
    "launch",
    "load",
    "load_config",
    "load_sweep",
    "register_callback",
    "register_environment",
    "register_family",
    "register_objective",
    "register_optimizer",
    "register_part",
    "register_reward",
]

_HOMES = {
    "Attention": "models.attention",
    "Batch": "core.batch",
    "Callback": "train.loop",
    "Environment": "posttrain.environment",
    "Family": "pretrained.hf.family",
    "FeedForward": "models.feed_forward",
    "Job": "api.job",
    "LanguageModel": "api.language_model",
    "Link": "pretrained.hf.family",
    "Mixer": "models.mixers.mixer",
    "Objective": "core.protocols",
    "Report": "run.report",
    "Run": "reporting.run",
    "RunConfig": "config.schema",
    "Trainer": "run.trainer",
    "UserError": "core.errors",
    "built_in_family": "pretrained.hf.families",
    "launch": "api.launching",
    "load": "api.language_model",
    "load_config": "config.compose",
    "load_sweep": "config.sweeps",
    "register_callback": "core.built_ins",
    "register_environment": "core.built_ins",
    "register_family": "core.built_ins",
    "register_objective": "core.built_ins",
    "register_optimizer": "core.built_ins",
    "register_part": "core.built_ins",
    "register_reward": "core.built_ins",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
