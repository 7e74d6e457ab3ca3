"""Settings of experts and of latent attention that do not correspond to ours one to one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bytelatent.models.config import ModelConfig
from bytelatent.pretrained.hf.family import Rule, Settings


class LatentHeads(Rule):
    """DeepSeek gives a head's two parts, and lets YaRN scale the scores too."""

    def read(self, left: Settings, ours: Settings) -> Settings:
        head = left.pop("qk_nope_head_dim", 128) + ours["mla.rope_dim"]
        scaling = ours["rope_scaling"] or {}
        growth = 0.1 * scaling.get("mscale_all_dim", 0) * math.log(max(scaling.get("factor", 1), 1))
        return {"head_dim": head, "attention_scale": head**-0.5 * (1 + growth) ** 2}

    def write(self, config: ModelConfig) -> Settings:
        return {"qk_nope_head_dim": config.head_width - config.rotary_width}


@dataclass(frozen=True)
class SharedExperts(Rule):
    """They count them, and we give their width together."""

    usual: int = 1

    def read(self, left: Settings, ours: Settings) -> Settings:
        count = left.pop("n_shared_experts", self.usual) or 0
        return {"moe.shared_dim": count * ours["moe.expert_dim"] or None}

    def write(self, config: ModelConfig) -> Settings:
        return {"n_shared_experts": config.shared_width // config.expert_width}


class DeepSeekV2sChoice(Rule):
    def read(self, left: Settings, ours: Settings) -> Settings:
        groups, best = left.pop("n_group", None), left.pop("topk_group", None)
        method = left.pop("topk_method", "greedy")
        if method not in ("greedy", "group_limited_greedy"):
            raise ValueError(f"topk_method={method} is not greedy or group_limited_greedy.")
        if method == "greedy" or groups == 1:
            return {}
        return {"moe.n_groups": groups, "moe.top_groups": best, "moe.group_score": "best"}

    def write(self, config: ModelConfig) -> Settings:
        assert config.moe is not None
        method = "greedy" if config.moe.n_groups == 1 else "group_limited_greedy"
        groups = {"n_group": config.moe.n_groups, "topk_group": config.moe.top_groups}
        return groups | {"topk_method": method}


class DraftLayers(Rule):
    """A model is read without them, unless it is asked for them."""

    def read(self, left: Settings, ours: Settings) -> Settings:
        for key in ("num_nextn_predict_layers", "num_mtp_layers"):
            left.pop(key, None)
        return {}

    def write(self, config: ModelConfig) -> Settings:
        return {"num_nextn_predict_layers": config.mtp.depth * config.mtp.has_blocks}


class NoLightningAttention(Rule):
    def read(self, left: Settings, ours: Settings) -> Settings:
        if set(left.pop("attn_type_list", None) or ()) - {1}:
            raise ValueError("attn_type_list asks for lightning attention, which is not supported.")
        return {}


class GlmsQkNorm(Rule):
    def read(self, left: Settings, ours: Settings) -> Settings:
        return {"qk_norm": "head" if left.pop("use_qk_norm", False) else None}

    def write(self, config: ModelConfig) -> Settings:
        return {"use_qk_norm": config.qk_norm is not None}


@dataclass(frozen=True)
class NemotronsExperts(Rule):
    """They count only if some layer has them."""

    keys: Mapping[str, tuple[str, Any]]
    """Their key -> ours within `moe`, and their default."""

    def read(self, left: Settings, ours: Settings) -> Settings:
        found = {f"moe.{our}": left.pop(key, usual) for key, (our, usual) in self.keys.items()}
        found |= {"moe.scoring": "sigmoid", "moe.selection_bias": True}
        return found if "moe.dense_layers" in ours else {}

    def write(self, config: ModelConfig) -> Settings:
        if config.moe is None:
            return {}
        widths = {"expert_dim": config.expert_width, "shared_dim": config.shared_width or 1}
        moe = config.moe.model_dump() | widths  # They always have a shared expert.
        return {key: moe[ours] for key, (ours, _) in self.keys.items()}


class GranitesFeedForward(Rule):
    """Its shared expert is the dense feed-forward if there are no others."""

    def read(self, left: Settings, ours: Settings) -> Settings:
        shared = left.pop("shared_intermediate_size", 1024)
        experts, top_k = left.pop("num_local_experts", 8), left.pop("num_experts_per_tok", 2)
        width = left.pop("intermediate_size", 11008)
        if not experts:
            return {"ffn_dim": shared}
        moe = {"n_experts": experts, "top_k": top_k, "expert_dim": width, "shared_dim": shared}
        return {f"moe.{key}": value for key, value in moe.items()}

    def write(self, config: ModelConfig) -> Settings:
        moe = config.moe
        return {
            "shared_intermediate_size": config.shared_width,
            "num_local_experts": moe.n_experts if moe else 0,
            "num_experts_per_tok": config.copies_of_tokens,
            "intermediate_size": config.expert_width,
        }
