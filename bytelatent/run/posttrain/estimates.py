"""Estimates the bytes of the models that post-training holds beside the one that it trains.

A reward model is left out, since only its own files say how large it is.
"""

from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import ESTIMATES
from bytelatent.objectives.online_config import Online, RolloutConfig
from bytelatent.planning.estimates import Estimate
from bytelatent.planning.setting import BYTES, Setting


@ESTIMATES.register("posttrain")
class OtherModels(Estimate):
    def __init__(self, config: RunConfig) -> None:
        self.objective = config.objective

    def resident(self, setting: Setting, rank: int) -> float:
        """The weights of the reference, which is laid out as the policy is, and of the sampler."""
        objective = self.objective
        total = 4 * setting.shard_of(rank) if objective.holds_reference else 0.0
        if isinstance(objective, Online) and objective.rollout.gpus is None:
            total += sampler_weights(setting, objective.rollout)
        return total

    def between_updates(self, setting: Setting) -> float | None:
        if isinstance(self.objective, Online):
            completions = self.objective.completions_per_prompt
            return sampling_workspace(setting, self.objective.rollout, completions)
        return None


def sampling_workspace(
    setting: Setting, rollout: RolloutConfig, completions_per_prompt: int
) -> float:
    """The cache of the sampler's fullest batch, and one block's work on its prompts."""
    model, data = setting.model, setting.data
    if rollout.gpus is not None:
        return 0
    completions = data.rows_per_update * rollout.minibatches * completions_per_prompt
    own_completions = -(-completions // (setting.layout.ranks // rollout.tp_size))
    tokens = min(own_completions * data.seq_len, max(rollout.max_tokens, data.seq_len))
    cached = 2 * len(model.attention_layers) * model.kv_heads * model.head_width
    in_a_block = 4 * model.dim * rollout.tp_size + 3 * model.active_width
    return tokens * (cached + in_a_block) * _value_bytes(setting, rollout) / rollout.tp_size


def sampler_weights(setting: Setting, rollout: RolloutConfig) -> float:
    stacks = sum(setting.anatomy.stacks)
    held = setting.anatomy.total - stacks + stacks / rollout.ep_size
    if rollout.fsdp_type == "full_shard":
        held = setting.anatomy.total * rollout.tp_size / setting.layout.ranks
    return held / rollout.tp_size * _value_bytes(setting, rollout)


def _value_bytes(setting: Setting, rollout: RolloutConfig) -> int:
    if rollout.dtype == "auto":
        return BYTES["bf16" if setting.on_gpu else "fp32"]
    return BYTES[rollout.dtype]
