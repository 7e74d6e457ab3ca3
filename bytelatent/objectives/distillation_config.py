"""The section of the objective that learns a teacher's distributions."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from bytelatent.core.inference import InferenceConfig
from bytelatent.core.schema import Divergence, RecordKind
from bytelatent.objectives.base_config import HeldModel, ObjectiveSection, Share
from bytelatent.objectives.online_config import RolloutConfig

# A teacher with random weights, for trial runs. Alone it has the student's shape, and before a
# path that model's.
UNTRAINED = "untrained:"


class StudentSamplingConfig(InferenceConfig):
    """It holds the copy of the student that samples."""

    free_on_resume = ("tp_size", "ep_size", "fsdp_type", "max_tokens")

    max_new_tokens: PositiveInt = 256
    """distill: most tokens in one of the student's samples."""
    temperature: PositiveFloat = 1.0
    """distill: of sampling alone."""

    def as_rollout(self) -> RolloutConfig:
        """For RL's sampler. A race draws the same tokens on any layout."""
        return RolloutConfig(**self.model_dump(), draw="race")


class DistillConfig(ObjectiveSection):
    head_work = "divergence"
    has_own_validation = True
    free_on_resume = ("teacher",)  # Its weights are compared instead of its path.

    name: Literal["distill"] = "distill"
    teacher: Annotated[str, Field(min_length=1)] | None = None
    """distill: a run, checkpoint, Hugging Face folder or hub name, with the student's tokenizer."""
    divergence: Divergence = "forward_kl"
    """distill: forward_kl is KL(teacher, student), reverse_kl the opposite, and jsd in between."""
    jsd_beta: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """distill: the teacher's share in the mixture of jsd. Toward 0, it acts as forward_kl."""
    temperature: PositiveFloat = 1.0
    """distill: divides both models' logits. The loss is not multiplied by its square."""
    label_weight: NonNegativeFloat = 0.0
    """distill: weight of an added cross-entropy of the data's own tokens."""
    records: Literal["demonstrations", "text"] = "demonstrations"
    """distill: demonstrations are what sft reads, and text what pretraining does."""
    on_policy: Share = 0.0
    """distill: the share of steps on the student's own samples. At 1, the data needs no replies."""
    rollout: StudentSamplingConfig = StudentSamplingConfig()

    @property
    def reads(self) -> RecordKind:  # type: ignore[override]
        return "prompts" if self.on_policy == 1 else self.records

    @property
    def trains_on_own_samples(self) -> bool:
        return self.on_policy > 0

    @property
    def most_scored_tokens(self) -> int | None:
        return self.rollout.max_new_tokens if self.on_policy == 1 else None

    @property
    def stored_teacher(self) -> str | None:
        """The path of the model that gives the teacher its shape, unless the student does."""
        return (self.teacher or "").removeprefix(UNTRAINED) or None

    @property
    def has_untrained_teacher(self) -> bool:
        return (self.teacher or "").startswith(UNTRAINED)

    def held_models(self, ranks: int) -> list[HeldModel]:
        return [HeldModel("objective.rollout", self.rollout, ranks)] if self.on_policy else []

    def models_to_read(self, is_resumed: bool) -> list[str]:
        return [self.teacher] if self.teacher and not self.has_untrained_teacher else []

    def caveats(self) -> Iterator[str]:
        if self.has_untrained_teacher:
            yield "The teacher has random weights, so the student learns nothing of use."

    @model_validator(mode="after")
    def _check_keys_have_effects(self) -> Self:
        changed = self.changed_keys()
        if "jsd_beta" in changed and self.divergence != "jsd":
            raise ValueError("objective.jsd_beta needs objective.divergence=jsd.")
        if "rollout" in changed and not self.on_policy:
            raise ValueError("The keys of objective.rollout need objective.on_policy above 0.")
        if self.on_policy and self.records == "text":
            raise ValueError(
                "objective.on_policy samples replies to prompts, which objective.records=text has "
                "none of. Give records with a prompt, and set objective.records=demonstrations."
            )
        if self.on_policy == 1 and self.label_weight:
            raise ValueError(
                "With objective.on_policy=1 there are no labels for objective.label_weight. "
                "Lower the first, or set the second to 0."
            )
        return self
