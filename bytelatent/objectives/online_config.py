"""The sections of the objectives that learn from rewards for their own samples."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from bytelatent.core.inference import InferenceConfig
from bytelatent.core.schema import Section
from bytelatent.objectives.base_config import HeldModel, PairLoss, Referenced, Share


class RewardConfig(Section):
    model: str | None = None
    """RL: an outcome reward model. The rewards that are set add up."""
    verifier: bool | None = None
    """RL: 1 if the final number is the record's answer. Unset, only if there is no other reward."""
    function: Annotated[str, Field(pattern=r".:\w+$")] | None = None
    """RL: file.py:name of a function (prompt, completion, record) -> reward."""
    missing_eos_penalty: NonNegativeFloat = 0.0
    """RL: taken off the reward of a completion that did not end by itself."""

    @property
    def verifies(self) -> bool:
        return not (self.model or self.function) if self.verifier is None else self.verifier

    def models_to_read(self, is_resumed: bool) -> list[str]:
        return [self.model] if self.model else []


class RolloutConfig(InferenceConfig):
    """It holds the sampling replica and a reward model."""

    free_on_resume = ("gpus", "tp_size", "ep_size", "fsdp_type", "max_tokens")

    max_new_tokens: PositiveInt = 256
    """RL: most tokens in a completion."""
    temperature: PositiveFloat = 1.0
    """RL: of sampling, and so of the policy that is trained."""
    draw: Literal["race", "by_rank"] = "by_rank"
    """RL: how a seed picks tokens. With a large vocabulary, only a race is alike on any layout."""
    minibatches: PositiveInt = 1
    """RL: global batches that are sampled at once, and then trained on in turn."""
    epochs: PositiveInt = 1
    """RL: times that those are gone through."""
    gpus: PositiveInt | None = None
    """RL: GPUs of a separate job that samples. Unset, the training ranks do."""


class Online(Referenced):
    reads = "prompts"
    reward: RewardConfig = RewardConfig()
    rollout: RolloutConfig = RolloutConfig()

    @property
    def completions_per_prompt(self) -> int:
        return 2

    @property
    def most_scored_tokens(self) -> int:
        completions_in_a_row = self.completions_per_prompt // self.rows_per_record
        return completions_in_a_row * self.rollout.max_new_tokens

    @property
    def appended_tokens(self) -> int:
        """A row has room for its prompt and one completion. A pair's second one comes on top."""
        return self.most_scored_tokens - self.rollout.max_new_tokens

    def held_models(self, ranks: int) -> list[HeldModel]:
        sampler = HeldModel("objective.rollout", self.rollout, self.rollout.gpus or ranks)
        reward_model = HeldModel("objective.rollout", self.rollout, ranks)
        return [sampler, reward_model] if self.reward.model else [sampler]

    def with_reward_function(self) -> Self:
        reward = self.reward.model_copy(update={"verifier": bool(self.reward.verifier)})
        return self.model_copy(update={"reward": reward})


class PolicyGradientConfig(Online):
    head_work = "entropies"

    samples: PositiveInt = 8
    """grpo, ppo: completions of each prompt."""
    clip: PositiveFloat = 0.2
    """grpo, ppo: how far a token's probability ratio may move and still be rewarded."""
    kl_coef: NonNegativeFloat = 0.3
    """grpo, ppo: weight of the KL divergence from the reference. 0 needs no reference."""
    entropy_coef: NonNegativeFloat = 0.0
    """grpo, ppo: weight of a bonus for entropy."""
    whiten: bool = True
    """grpo, ppo: give advantages a deviation of 1, in each group or in the whole rollout."""
    average: Literal["token", "sequence"] = "token"
    """grpo, ppo: what counts equally in the loss."""

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0

    @property
    def completions_per_prompt(self) -> int:
        return self.samples

    @property
    def rows_per_record(self) -> int:
        return self.samples


class GrpoConfig(PolicyGradientConfig):
    name: Literal["grpo"] = "grpo"
    samples: Annotated[int, Field(ge=2)] = 8
    kl_coef: NonNegativeFloat = 0.04


class PpoConfig(PolicyGradientConfig):
    heads = "both"
    name: Literal["ppo"] = "ppo"
    samples: PositiveInt = 1
    entropy_coef: NonNegativeFloat = 0.001
    gamma: Share = 1.0
    """ppo: discount for each token."""
    lam: Share = 0.95
    """ppo: lambda of generalised advantage estimation."""
    value_coef: PositiveFloat = 0.5
    """ppo: weight of the critic's loss. The critic is a second head on the policy."""
    value_clip: PositiveFloat = 0.2
    """ppo: how far a value may move from the rollout's and still lower that loss."""


class OnlineDpoConfig(Online, PairLoss):
    name: Literal["online_dpo"] = "online_dpo"

    @property
    def has_pairs(self) -> bool:
        return True
