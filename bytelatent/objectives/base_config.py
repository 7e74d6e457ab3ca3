"""What every objective's section states, and the keys that several of them have."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    model_validator,
)

from bytelatent.core.errors import UserError
from bytelatent.core.inference import InferenceConfig
from bytelatent.core.schema import Heads, RecordKind, Section

Share = Annotated[float, Field(ge=0, le=1)]
# What an objective asks of the head, which decides the memory that the loss takes.
HeadWork = Literal["cross_entropy", "divergence", "log_probs", "entropies", "few_logits", "values"]
OwnRecords = Literal["text", "demonstrations", "pairs"]


class HeldModel(NamedTuple):
    key: str
    """Of the section that says how it is held."""
    config: InferenceConfig
    ranks: int


class ObjectiveSection(Section):
    reads: ClassVar[RecordKind] = "text"
    heads: ClassVar[Heads] = "vocabulary"
    head_work: ClassVar[HeadWork] = "cross_entropy"
    network_section: ClassVar[str | None] = None
    """The section of `model` that it trains, and adds to a model that lacks it."""
    may_have_reference: ClassVar[bool] = False
    has_own_validation: ClassVar[bool] = False
    """Its held-out examples need more than its `sums`, so a feature of its own scores them."""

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
    def trains_on_own_samples(self) -> bool:
        """Whether some of its batches are not in the data."""
        return self.reads == "prompts"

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


class Referenced(ObjectiveSection):
    may_have_reference = True

    reference: str | None = None
    """dpo, RL: the model to stay close to. Unset, the one that the run starts from."""

    @property
    def needs_reference(self) -> bool:
        return True

    def caveats(self) -> Iterator[str]:
        if self.reference and not self.needs_reference:
            yield "With objective.kl_coef=0, objective.reference is never read."


class PairLoss(ObjectiveSection):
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
