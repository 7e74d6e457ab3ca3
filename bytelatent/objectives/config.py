"""The `objective` group."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, get_args

from pydantic import (
    Discriminator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from bytelatent.core.built_ins import OBJECTIVES
from bytelatent.core.errors import UserError
from bytelatent.core.inference import InferenceConfig
from bytelatent.core.schema import Heads, RecordKind, RewardToken, Section

Share = Annotated[float, Field(ge=0, le=1)]
# What an objective asks of the head, which decides the memory that the loss takes.
HeadWork = Literal["cross_entropy", "log_probs", "entropies", "few_logits", "values"]
OwnRecords = Literal["text", "demonstrations", "pairs"]


class HeldModel(NamedTuple):
    key: str
    """Of the section that says how it is held."""
    config: InferenceConfig
    ranks: int


class _Objective(Section):
    reads: ClassVar[RecordKind] = "text"
    heads: ClassVar[Heads] = "vocabulary"
    head_work: ClassVar[HeadWork] = "cross_entropy"
    network_section: ClassVar[str | None] = None
    """The section of `model` that it trains, and adds to a model that lacks it."""
    may_have_reference: ClassVar[bool] = False

    @property
    def needs_reference(self) -> bool:
        return False

    @property
    def holds_reference(self) -> bool:
        """Whether the reference model stays in memory while the run trains."""
        return self.needs_reference

    @property
    def has_pairs(self) -> bool:
        """Whether a row has two branches that share a prompt."""
        return self.reads in ("pairs", "outcomes")

    @property
    def rows_per_record(self) -> int:
        return 1

    @property
    def appended_tokens(self) -> int:
        """That a row may have beyond `data.seq_len`."""
        return 0

    @property
    def most_scored_tokens(self) -> int | None:
        """In a row, if not all of them can be."""
        return None

    def held_models(self, ranks: int) -> list[HeldModel]:
        """Those that it runs without gradients, in a job of so many ranks."""
        return []

    def settled(self, saved: Mapping[str, Any] | None) -> Self:
        """With values for the keys that follow the run's start. `saved` is a checkpoint's."""
        return self

    def with_reward_function(self) -> Self:
        """For a run whose `Trainer` is given one."""
        raise UserError("A reward is for the objectives grpo, ppo and online_dpo.")


class CrossEntropyConfig(_Objective):
    z_loss: NonNegativeFloat = 0.0
    """next_token, sft: weight of the squared logarithm of the softmax's denominator."""


class NextTokenConfig(CrossEntropyConfig):
    name: Literal["next_token"] = "next_token"
    """next_token, sft, block_diffusion, dpo, simpo, orm, prm, grpo, ppo, online_dpo, or yours."""


class SftConfig(CrossEntropyConfig):
    reads = "demonstrations"
    name: Literal["sft"] = "sft"


class BlockDiffusionConfig(_Objective):
    reads = "canvases"
    network_section = "diffusion"

    name: Literal["block_diffusion"] = "block_diffusion"
    min_noise: Annotated[float, Field(gt=0, le=1)] = 0.001
    """block_diffusion: an example's share of corrupted tokens is uniform between this and 1."""
    self_conditioning_rate: Share = 0.5
    """block_diffusion: the chance that an example is told what a first pass predicted."""
    encoder_weight: NonNegativeFloat = 1.0
    """block_diffusion: weight of the next-token loss on the clean text."""


class Referenced(_Objective):
    may_have_reference = True

    reference: str | None = None
    """dpo, RL: the model to stay close to. Unset, the one that the run starts from."""

    @property
    def needs_reference(self) -> bool:
        return True

    def caveats(self) -> Iterator[str]:
        if self.reference and not self.needs_reference:
            yield "With objective.kl_coef=0, objective.reference is never read."


class PairLoss(_Objective):
    head_work = "log_probs"

    beta: PositiveFloat = 0.1
    """Preferences: multiplies the margin between the two sides."""
    loss: Literal["sigmoid", "hinge", "ipo"] = "sigmoid"
    """Preferences: of that margin. ipo takes each side's mean over its tokens."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """Preferences: the chance that a label is wrong, for the sigmoid loss."""
    sft_weight: NonNegativeFloat = 0.0
    """Preferences: weight of an added next-token loss on the chosen side."""

    @model_validator(mode="after")
    def _check_smoothing(self) -> Self:
        if self.label_smoothing and self.loss != "sigmoid":
            raise ValueError("objective.label_smoothing needs objective.loss=sigmoid.")
        return self


class DpoConfig(Referenced, PairLoss):
    reads = "pairs"
    free_on_resume = ("cache_reference",)

    name: Literal["dpo"] = "dpo"
    cache_reference: bool = True
    """dpo: score with the reference once, before training, and keep only the scores."""

    @property
    def holds_reference(self) -> bool:
        return not self.cache_reference


class SimpoConfig(PairLoss):
    reads = "pairs"
    name: Literal["simpo"] = "simpo"
    beta: PositiveFloat = 2.5
    target_margin: NonNegativeFloat = 1.4
    """simpo: by how much the chosen side's mean log-probability should lead."""


class OrmConfig(_Objective):
    reads, heads = "outcomes", "value"
    head_work = "values"
    free_on_resume = ("reward_token",)  # The examples are compared, in which it may change nothing.

    name: Literal["orm"] = "orm"
    reward_token: RewardToken | None = None
    """orm: where a side is read. Unset, as the run began: at the last token, like transformers."""

    def settled(self, saved: Mapping[str, Any] | None) -> Self:
        # The first release had no such key, and read the reply's terminator.
        began_with = saved.get("reward_token", "terminator") if saved else "last"
        return self.model_copy(update={"reward_token": self.reward_token or began_with})


class PrmConfig(_Objective):
    reads = "steps"
    head_work = "few_logits"
    name: Literal["prm"] = "prm"
    placeholder: Annotated[str, Field(min_length=1)] = "ки"
    """prm: the text after each step, at which the model judges it."""
    reward_tokens: tuple[str, str] = ("+", "-")
    """prm: the tokens that stand for a right and for a wrong step."""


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


class OwnObjectiveConfig(Referenced):
    """For every name that is not built in."""

    head_work = "log_probs"

    name: Annotated[str, Field(min_length=1)]
    options: dict[str, Any] = {}
    """Your own: its keyword arguments."""
    records: OwnRecords = "text"
    """Your own: what it reads. Unset, what its class or the objective that it replaces does."""
    has_reference: bool = False
    """Your own: batches have a reference's log-probabilities. Unset, found in the same way."""

    @property
    def reads(self) -> RecordKind:  # type: ignore[override]
        return self.records

    @property
    def needs_reference(self) -> bool:
        return self.has_reference

    @model_validator(mode="after")
    def _check_reference(self) -> Self:
        if self.has_reference and self.records == "text":
            raise ValueError("A reference scores examples. Set objective.records=demonstrations.")
        if self.reference and not self.has_reference:
            raise ValueError("objective.reference needs objective.has_reference=true.")
        return self


def _tag_of(section: Any) -> str:
    name = section.get("name") if isinstance(section, dict) else getattr(section, "name", None)
    return name if isinstance(name, str) and OBJECTIVES.is_built_in(name) else "your own"


ObjectiveConfig = Annotated[
    Annotated[NextTokenConfig, Tag("next_token")]
    | Annotated[SftConfig, Tag("sft")]
    | Annotated[BlockDiffusionConfig, Tag("block_diffusion")]
    | Annotated[DpoConfig, Tag("dpo")]
    | Annotated[SimpoConfig, Tag("simpo")]
    | Annotated[OrmConfig, Tag("orm")]
    | Annotated[PrmConfig, Tag("prm")]
    | Annotated[GrpoConfig, Tag("grpo")]
    | Annotated[PpoConfig, Tag("ppo")]
    | Annotated[OnlineDpoConfig, Tag("online_dpo")]
    | Annotated[OwnObjectiveConfig, Tag("your own")],
    Discriminator(_tag_of),
]
# The built-in objectives' sections, by name.
SECTIONS: dict[str, type[_Objective]] = {
    tag.tag: section
    for section, tag in map(get_args, get_args(get_args(ObjectiveConfig)[0]))
    if OBJECTIVES.is_built_in(tag.tag)
}


def section_of(values: Mapping[str, Any]) -> type[_Objective]:
    """The class that these values will be validated as."""
    return SECTIONS.get(str(values.get("name")), OwnObjectiveConfig)


def first_that_reads(records: str) -> str | None:
    """The name of the plainest built-in objective with such records."""
    return next((name for name, section in SECTIONS.items() if section.reads == records), None)
