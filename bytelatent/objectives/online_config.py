"""The sections of the objectives that learn from rewards for their own samples."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from bytelatent.core.errors import did_you_mean
from bytelatent.core.inference import InferenceConfig
from bytelatent.core.schema import Section
from bytelatent.objectives.base_config import HeldModel, PairLoss, Referenced, Share

Average = Literal["token", "sequence", "rollout_token", "max_length"]
# The names under which the rewards that are not registered are weighted and logged.
PENALTIES = ("missing_eos", "overlong")
BUILT_IN_REWARDS = ("function", "verifier", "environment", "model", *PENALTIES)


class CallingConfig(Section):
    """How the user's own code is run."""

    free_on_resume: ClassVar[tuple[str, ...]] = ("timeout_seconds", "concurrency")

    timeout_seconds: Annotated[float, Field(gt=0, le=1e6)] = 600.0
    """RL: a call that takes longer has failed."""
    concurrency: PositiveInt | None = None
    """RL: calls at a time on a rank. Unset, plain functions go in turn, and async ones at once."""


class RewardConfig(CallingConfig):
    free_on_resume = (*CallingConfig.free_on_resume, "on_error")

    model: str | None = None
    """RL: an outcome reward model. The rewards that are set add up."""
    verifier: bool | None = None
    """RL: 1 if the final number is the record's answer. Unset, only if there is no other reward."""
    function: Annotated[str, Field(pattern=r".:\w+$")] | None = None
    """RL: file.py:name of a function (prompt, completion, record) -> reward."""
    functions: list[str] = []
    """RL: registered rewards."""
    options: dict[str, dict[str, Any]] = {}
    """RL: a registered reward's name -> its keyword arguments."""
    weights: dict[str, float] = {}
    """RL: a reward's name, such as verifier or model -> its weight, if that is not 1."""
    missing_eos_penalty: NonNegativeFloat = 0.0
    """RL: taken off the reward of a completion that did not end by itself."""
    overlong_share: Share = 0.0
    """RL: over this last share of max_new_tokens, DAPO's length reward falls from 0 to -1."""
    on_error: Literal["stop", "count"] = "stop"
    """RL: whether a reward that fails ends the run, or is counted and abstains."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name in self.functions:
            if name in BUILT_IN_REWARDS:
                raise ValueError(
                    f"objective.reward.functions: {name} is built in, and has a key of its own. "
                    "Set that, or register yours under another name."
                )
            if self.functions.count(name) > 1:
                raise ValueError(f"objective.reward.functions lists {name} twice. List it once.")
        known = {"options": self.functions, "weights": [*self.functions, *BUILT_IN_REWARDS]}
        for key, names in known.items():
            for name in getattr(self, key):
                if name not in names:
                    raise ValueError(
                        f"objective.reward.{key} has {name}, which objective.reward.functions "
                        f"does not list.{did_you_mean(name, names)}"
                    )
        return self

    def models_to_read(self, is_resumed: bool) -> list[str]:
        return [self.model] if self.model else []


class EnvironmentConfig(CallingConfig):
    name: str | None = None
    """RL: a registered environment, which answers each of the model's turns."""
    options: dict[str, Any] = {}
    """RL: its keyword arguments."""
    max_turns: PositiveInt | None = None
    """RL: of the model, in a completion. Unset, as many as fit into max_new_tokens."""

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.name is None and (keys := self.changed_keys()):
            raise ValueError(f"objective.environment.{keys[0]} needs objective.environment.name.")
        return self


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
    environment: EnvironmentConfig = EnvironmentConfig()

    @property
    def has_own_rewards(self) -> bool:
        """Whether code of the user's judges completions, and so may read any field of a record."""
        return bool(self.reward.function or self.reward.functions or self.environment.name)

    @property
    def verifies(self) -> bool:
        if self.reward.verifier is None:
            return not (self.reward.model or self.has_own_rewards)
        return self.reward.verifier

    @property
    def needs_sampler_log_probs(self) -> bool:
        return False

    @property
    def completions_per_prompt(self) -> int:
        return 2

    @property
    def most_scored_tokens(self) -> int:
        completions_in_a_row = self.completions_per_prompt // self.rows_per_record
        return completions_in_a_row * self.rollout.max_new_tokens

    @property
    def appended_tokens(self) -> int:
        """A row has room for its prompt and one completion. Any further ones come on top."""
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
    average: Average = "token"
    """grpo, ppo: what counts equally in the loss. The last two are DAPO's and Dr. GRPO's."""

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0

    @property
    def completions_per_prompt(self) -> int:
        return self.samples

    @property
    def rows_per_record(self) -> int:
        return self.samples


class ImportanceSamplingConfig(Section):
    """Weighs the loss by old policy / sampler, which stale weights and rounding move off 1."""

    mode: Literal["auto", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = (
        "auto"
    )
    """grpo: clamp or zero a weight out of bounds. auto is token_truncate if stale, or else off."""
    max: PositiveFloat = 3.0
    """grpo: the upper bound of a weight."""
    min: NonNegativeFloat = 0.0
    """grpo: the lower bound."""

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.min >= self.max:
            raise ValueError("objective.importance_sampling.min must be below its max.")
        return self


class GrpoConfig(PolicyGradientConfig):
    free_on_resume = ("share_prompts",)

    name: Literal["grpo"] = "grpo"
    samples: Annotated[int, Field(ge=2)] = 8
    kl_coef: NonNegativeFloat = 0.04
    loss: Literal["clipped", "cispo"] = "clipped"
    """grpo: cispo caps the ratio as a constant weight, so that no token loses its gradient."""
    clip_high: PositiveFloat | None = None
    """grpo: how far a ratio may rise, where clip is then how far it may fall. Unset, clip."""
    ratio_cap: PositiveFloat = 5.0
    """grpo: cispo's largest weight."""
    ratio_level: Literal["token", "sequence"] = "token"
    """grpo: sequence gives a completion one ratio, the geometric mean of its tokens' (GSPO)."""
    whiten_over: Literal["group", "rollout"] = "group"
    """grpo: whose deviation divides the advantages."""
    whiten_each_reward: bool = False
    """grpo: standardise each reward in its group, then their weighted sum over the rollout."""
    kl_bias_correction: bool = False
    """grpo: multiply each token's KL estimate by its ratio."""
    mask_truncated: bool = False
    """grpo: a completion that was cut gets no loss. Its reward still counts in its group."""
    resample_rounds: NonNegativeInt = 0
    """grpo: most further batches of prompts that are sampled to replace groups that tie (DAPO)."""
    max_staleness: NonNegativeInt = 0
    """grpo: rollouts by which sampling runs ahead of training. With rollout.gpus, they overlap."""
    importance_sampling: ImportanceSamplingConfig = ImportanceSamplingConfig()
    share_prompts: bool = False
    """grpo: a row holds a whole group, so that training computes its prompt only once."""

    @property
    def needs_sampler_log_probs(self) -> bool:
        return self.max_staleness > 0 or self.importance_sampling.mode != "auto"

    @property
    def rows_per_record(self) -> int:
        return 1 if self.share_prompts else self.samples

    @model_validator(mode="after")
    def _check_that_keys_have_an_effect(self) -> Self:
        if self.whiten_each_reward and self.changed_keys({"whiten", "whiten_over"}):
            raise ValueError(
                "objective.whiten_each_reward scales the advantages in its own way. "
                "Set objective.whiten=true and objective.whiten_over=group."
            )
        if self.whiten_over != "group" and not self.whiten:
            raise ValueError("objective.whiten_over needs objective.whiten=true.")
        if self.loss == "cispo" and self.changed_keys({"clip", "clip_high"}):
            raise ValueError(
                "cispo does not clip. Its bound is objective.ratio_cap. "
                "Set objective.clip=0.2 and objective.clip_high=null, which are the defaults."
            )
        if self.loss != "cispo" and self.changed_keys({"ratio_cap"}):
            raise ValueError("objective.ratio_cap needs objective.loss=cispo.")
        if self.importance_sampling.changed_keys() and not self.needs_sampler_log_probs:
            raise ValueError("Bounds on the weights need objective.importance_sampling.mode.")
        return self

    def caveats(self) -> Iterator[str]:
        yield from super().caveats()
        if self.kl_bias_correction and not self.kl_coef:
            yield "With objective.kl_coef=0, objective.kl_bias_correction does nothing."
        if self.max_staleness and self.rollout.gpus is None:
            yield (
                "Without objective.rollout.gpus the training ranks sample, so "
                "objective.max_staleness makes rollouts stale but saves no time."
            )


class PpoConfig(PolicyGradientConfig):
    heads = "both"
    name: Literal["ppo"] = "ppo"
    samples: PositiveInt = 1
    entropy_coef: NonNegativeFloat = 0.001
    average: Literal["token", "sequence"] = "token"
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
