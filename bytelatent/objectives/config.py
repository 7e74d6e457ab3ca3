"""The `objective` group."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    Discriminator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    Tag,
    model_validator,
)

from bytelatent.core.built_ins import OBJECTIVES
from bytelatent.core.schema import RecordKind, RewardToken
from bytelatent.objectives.base_config import (
    ObjectiveSection,
    OwnRecords,
    PairLoss,
    Referenced,
    Share,
)
from bytelatent.objectives.distillation_config import DistillConfig
from bytelatent.objectives.online_config import GrpoConfig, OnlineDpoConfig, PpoConfig


class CrossEntropyConfig(ObjectiveSection):
    z_loss: NonNegativeFloat = 0.0
    """next_token, sft: weight of the squared logarithm of the softmax's denominator."""


class NextTokenConfig(CrossEntropyConfig):
    name: Literal["next_token"] = "next_token"
    """next_token, sft, distill, block_diffusion, dpo, simpo, orm, prm, grpo, ppo, online_dpo, or
    yours."""


class SftConfig(CrossEntropyConfig):
    reads = "demonstrations"
    name: Literal["sft"] = "sft"


class BlockDiffusionConfig(ObjectiveSection):
    reads = "canvases"
    network_section = "diffusion"

    name: Literal["block_diffusion"] = "block_diffusion"
    min_noise: Annotated[float, Field(gt=0, le=1)] = 0.001
    """block_diffusion: an example's share of corrupted tokens is uniform between this and 1."""
    self_conditioning_rate: Share = 0.5
    """block_diffusion: the chance that an example is told what a first pass predicted."""
    encoder_weight: NonNegativeFloat = 1.0
    """block_diffusion: weight of the next-token loss on the clean text."""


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


class OrmConfig(ObjectiveSection):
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


class PrmConfig(ObjectiveSection):
    reads = "steps"
    head_work = "few_logits"
    name: Literal["prm"] = "prm"
    placeholder: Annotated[str, Field(min_length=1)] = "ки"
    """prm: the text after each step, at which the model judges it."""
    reward_tokens: tuple[str, str] = ("+", "-")
    """prm: the tokens that stand for a right and for a wrong step."""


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
    | Annotated[DistillConfig, Tag("distill")]
    | Annotated[OwnObjectiveConfig, Tag("your own")],
    Discriminator(_tag_of),
]
# The built-in objectives' sections, by name.
SECTIONS: dict[str, type[ObjectiveSection]] = {
    tag.tag: section
    for section, tag in map(get_args, get_args(get_args(ObjectiveConfig)[0]))
    if OBJECTIVES.is_built_in(tag.tag)
}


def section_of(values: Mapping[str, Any]) -> type[ObjectiveSection]:
    """The class that these values will be validated as."""
    return SECTIONS.get(str(values.get("name")), OwnObjectiveConfig)


def first_that_reads(records: str) -> str | None:
    """The name of the plainest built-in objective with such records."""
    return next((name for name, section in SECTIONS.items() if section.reads == records), None)
