"""Settings of the families with Mamba-2 that do not correspond to ours one to one."""

import math
from dataclasses import dataclass, field
from typing import Any

from bytelatent.models.config import ModelConfig
from bytelatent.models.mixers.config import Mamba2Options
from bytelatent.pretrained.hf.family import Rule, Settings
from bytelatent.pretrained.hf.rope_rules import Rope

MAMBA = "part_options.mamba2."


def _mamba_of(config: ModelConfig) -> Mamba2Options | None:
    options = config.mixer_options.get("mamba2")
    return options if isinstance(options, Mamba2Options) else None


@dataclass(frozen=True)
class Expansion(Rule):
    """They state the heads' width together too, as a whole multiple of the model's."""

    key: str
    without_mamba: Settings = field(default_factory=dict)
    """Sizes that pass their checks at any width, for a model that has no such layer."""

    def read(self, left: Settings, ours: Settings) -> Settings:
        inner, heads = left.pop(self.key, 2) * ours["dim"], ours[f"{MAMBA}n_heads"]
        if (width := ours[f"{MAMBA}head_dim"]) == "auto":
            width = inner // heads
        if heads * width != inner:
            raise ValueError(f"{self.key} does not fit {heads} Mamba heads of {width}.")
        return {f"{MAMBA}head_dim": width}

    def write(self, config: ModelConfig) -> Settings:
        if (mamba := _mamba_of(config)) is None:
            return self.without_mamba
        factor, left_over = divmod(mamba.inner_width, config.dim)
        if left_over:
            raise ValueError("Mamba heads that are together no multiple of model.dim")
        return {self.key: factor}


class StepLimits(Rule):
    def read(self, left: Settings, ours: Settings) -> Settings:
        least, most = map(_number, left.pop("time_step_limit", None) or (0, math.inf))
        return {f"{MAMBA}min_step": least, f"{MAMBA}max_step": None if most == math.inf else most}

    def write(self, config: ModelConfig) -> Settings:
        """JSON has no infinity, so a limit that none will reach stands for it."""
        mamba = _mamba_of(config)
        if mamba is None or not (mamba.min_step or mamba.max_step):
            return {}
        return {"time_step_limit": [mamba.min_step, mamba.max_step or _UNREACHED]}


_UNREACHED = 1e30


def _number(value: Any) -> float:
    """transformers 5 spells infinity as {"__float__": "Infinity"}."""
    number = float(value["__float__"] if isinstance(value, dict) else value)
    return math.inf if number >= _UNREACHED else number


class GranitesMultipliers(Rule):
    def read(self, left: Settings, ours: Settings) -> Settings:
        residual = left.pop("residual_multiplier", 1.0)
        return {
            "attention_scale": left.pop("attention_multiplier", 1.0),
            "logit_multiplier": 1 / left.pop("logits_scaling", 1.0),
            "depth_multiplier": None if residual == 1 else residual * ours["n_layers"] ** 0.5,
        }

    def write(self, config: ModelConfig) -> Settings:
        root = config.n_layers**0.5
        factors = {
            "attention_multiplier": config.score_scale,
            "logits_scaling": 1 / config.logit_scale,
            "residual_multiplier": (config.depth_multiplier or root) / root,
        }
        return {key: float(f"{factor:.14g}") for key, factor in factors.items()}


class GranitesPositions(Rope):
    def read(self, left: Settings, ours: Settings) -> Settings:
        rope, kind = super().read(left, ours), left.pop("position_embedding_type", None)
        if kind not in ("rope", "nope", None):
            raise ValueError(f"position_embedding_type={kind} is not rope or nope.")
        return rope if kind == "rope" else {"positions": "none"}

    def write(self, config: ModelConfig) -> Settings:
        kind = "rope" if config.positions == "rope" else "nope"
        return super().write(config) | {"position_embedding_type": kind}
