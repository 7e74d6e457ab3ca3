"""RoPE's settings, which transformers 4 spreads over several keys, and 5 holds in one."""

import math
from dataclasses import dataclass

from bytelatent.models.config import ModelConfig
from bytelatent.models.rope_config import Llama3Scaling, LongRopeScaling
from bytelatent.pretrained.hf.family import FULL, SLIDING, Rule, Settings


@dataclass(frozen=True)
class Rope(Rule):
    theta: float = 10_000.0
    """Their default, as are the next two."""
    fraction: float | None = None
    """None if all of a head always rotates."""
    parameters: Settings | None = None
    unread: tuple[str, ...] = ()
    """Keys among the parameters that do nothing for text."""

    def read(self, left: Settings, ours: Settings) -> Settings:
        old, new = left.pop("rope_scaling", None), left.pop("rope_parameters", None)
        given = old or new or self.parameters or {}
        rope = {key: each for key, each in given.items() if key not in self.unread}
        rope = {key: value for key, value in rope.items() if value is not None}
        theta = rope.pop("rope_theta", left.pop("rope_theta", self.theta))
        fraction = left.pop("partial_rotary_factor", None) or self.fraction or 1
        fraction = rope.pop("partial_rotary_factor", fraction)
        if fraction != 1 and self.fraction is None:
            family = ours["family"]
            raise ValueError(f"partial_rotary_factor={fraction} is not part of a {family} model.")
        original = left.pop("original_max_position_embeddings", None)
        scaling = _scaling(rope, original, ours["max_seqlen"])
        return {"rope_theta": theta, "rope_fraction": fraction, "rope_scaling": scaling}

    def write(self, config: ModelConfig) -> Settings:
        """As transformers 4 spells them, which 5 and other tools read too."""
        scaling = config.rope_scaling
        theirs: Settings = {"rope_theta": config.rope_theta, "rope_scaling": _spelled(config)}
        if self.fraction is not None:
            theirs["partial_rotary_factor"] = config.rope_fraction
        if self.parameters and scaling is None:  # or their default would apply
            theirs["rope_scaling"] = {"rope_type": "default"}
        if isinstance(scaling, Llama3Scaling | LongRopeScaling):
            # llama.cpp looks for Llama 3's length only here, and transformers 4 for LongRoPE's.
            theirs["original_max_position_embeddings"] = scaling.original_max_position_embeddings
        return theirs


class MiniMaxsRope(Rope):
    def read(self, left: Settings, ours: Settings) -> Settings:
        if (width := left.pop("rotary_dim", None)) and not left.get("partial_rotary_factor"):
            left["partial_rotary_factor"] = width / ours["head_dim"]
        return super().read(left, ours)

    def write(self, config: ModelConfig) -> Settings:
        return super().write(config) | {"rotary_dim": config.rotary_width}


class PhisRope(Rope):
    """Phi-3 has only LongRoPE."""

    def read(self, left: Settings, ours: Settings) -> Settings:
        left.setdefault("original_max_position_embeddings", 4096)
        for key in ("rope_scaling", "rope_parameters"):
            rope = left.get(key) or {}
            if (rope.get("rope_type") or rope.get("type")) in ("su", "yarn"):  # its early names
                left[key] = rope | {"rope_type": "longrope"}
        return super().read(left, ours)

    def write(self, config: ModelConfig) -> Settings:
        return super().write(config) | {
            "rope_scaling": self._longrope(config),
            "original_max_position_embeddings": config.short_context or config.context_length,
        }

    def _longrope(self, config: ModelConfig) -> Settings | None:
        """transformers 4 takes it only with exactly three keys."""
        scaling = config.rope_scaling
        if not isinstance(scaling, LongRopeScaling):
            return None
        theirs: Settings = {"type": "longrope"}
        theirs |= scaling.model_dump(include={"short_factor", "long_factor"})
        factor = config.context_length / scaling.original_max_position_embeddings
        implied = scaling.model_copy(update={"factor": factor, "attention_factor": None})
        if not math.isclose(scaling.amplitude, implied.amplitude):
            theirs |= scaling.model_dump(include={"factor", "attention_factor"}, exclude_none=True)
        return theirs


@dataclass(frozen=True)
class RopeByLayerType(Rule):
    """Layers with a window have a RoPE of their own. `rope_scaling` is for the others alone."""

    theta: float
    sliding_theta_key: str | None = None
    """In transformers 4. Without one, `rope_theta` is for both."""
    sliding_theta: float = 10_000.0

    def read(self, left: Settings, ours: Settings) -> Settings:
        by_type = left.pop("rope_parameters", None) or {}
        if by_type.keys() - {SLIDING, FULL}:
            raise ValueError(f"rope_parameters must have a section for {SLIDING} and for {FULL}.")
        theta = sliding_theta = left.pop("rope_theta", self.theta)
        if self.sliding_theta_key:
            sliding_theta = left.pop(self.sliding_theta_key, self.sliding_theta)
        scaling = left.pop("rope_scaling", None) or {}
        of_full = {"rope_theta": theta} | (by_type.get(FULL) or {}) | scaling
        of_sliding = {"rope_theta": sliding_theta} | (by_type.get(SLIDING) or {})
        full, sliding = (
            Rope().read({"rope_parameters": each}, ours) for each in (of_full, of_sliding)
        )
        if ours["sliding_window"] is None:
            return full
        if "F" not in ours["window_pattern"]:
            return sliding
        if sliding["rope_scaling"] and not full["rope_scaling"]:
            raise ValueError("RoPE cannot be scaled in the sliding layers alone.")
        return sliding | {f"full_layers.{k}": full[k] for k in full if full[k] != sliding[k]}

    def write(self, config: ModelConfig) -> Settings:
        """In the spellings of both releases."""
        replaced = config.full_layers.replacements if config.full_layers else {}
        full = config.model_copy(update=replaced)
        by_type = {
            kind: {"rope_theta": each.rope_theta} | (_spelled(each) or {"rope_type": "default"})
            for kind, each in ((SLIDING, config), (FULL, full))
        }
        theirs = {"rope_theta": full.rope_theta, "rope_scaling": _spelled(full)}
        if self.sliding_theta_key:
            theirs[self.sliding_theta_key] = config.rope_theta
        return theirs | {"rope_parameters": by_type}


def _scaling(rope: Settings, original: int | None, longest: int) -> Settings | None:
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if kind not in ("default", "linear", "llama3", "yarn", "longrope"):
        raise ValueError(f"the rope_type {kind} is not supported.")
    in_rope = rope.pop("original_max_position_embeddings", longest)
    if kind == "default" and rope:
        raise ValueError(f"RoPE without scaling has no use for {rope}.")
    if kind not in ("default", "linear"):
        original = rope["original_max_position_embeddings"] = original or in_rope
        rope.setdefault("factor", longest / original)
    return None if kind == "default" else {"rope_type": kind, **rope}


def _spelled(config: ModelConfig) -> Settings | None:
    if (scaling := config.rope_scaling) is None:
        return None
    spelled = scaling.model_dump(exclude_none=True)
    if isinstance(scaling, LongRopeScaling):  # transformers 4 passes over the factor.
        spelled["attention_factor"] = scaling.amplitude
    return spelled
