"""What a kind of network needs and allows. Shared code reads this, and never asks for the kind."""

from typing import TYPE_CHECKING, ClassVar

from bytelatent.core.schema import Section

if TYPE_CHECKING:
    from bytelatent.models.config import ModelConfig


class NetworkConfig(Section):
    """The section of `model` that makes it another network. This base describes a plain decoder."""

    name: ClassVar[str] = "decoder"
    """Under which its class is registered."""
    title: ClassVar[str] = "A decoder"
    """Opens a sentence about it."""
    decoding: ClassVar[str] = "token_by_token"
    """Under which the function that generates with it is registered."""
    gives_likelihoods: ClassVar[bool] = True
    """If not, it settles drafts, and samples by rules of its own."""
    has_pipeline_and_context_axes: ClassVar[bool] = True
    has_branches: ClassVar[bool] = True
    """Whether a row may hold several continuations of one context."""
    packs_prompts: ClassVar[bool] = True
    """Whether a batch's prompts may be read as one row."""
    reads_bytes: ClassVar[bool] = False
    """It has no other tokenizer, and uses any marks that prepared data has among its bytes."""
    keeps_keys: ClassVar[bool] = False
    """It takes each block's keys and values, for a later pass."""
    has_own_mask: ClassVar[bool] = False
    """It trains under another mask than the causal one of its rows."""
    has_separate_head: ClassVar[bool] = True
    """Whether an untied head is used only once, at the end of a pass."""
    has_peft_format: ClassVar[bool] = True
    """Whether PEFT can load its adapters."""
    may_be_added: ClassVar[bool] = False
    """Like a head, it can be put on a stored model, and its keys can change there."""
    adjustable_keys: ClassVar[tuple[str, ...]] = ()
    """Those that the command line may change on a stored model."""

    @property
    def appended_tokens(self) -> int:
        """That training adds to each row."""
        return 0

    def check(self, model: "ModelConfig") -> None:
        """Raises a `ValueError` if the model's other keys do not suit it."""

    def other_stacks(self, model: "ModelConfig") -> dict[str, "ModelConfig"]:
        """Its blocks besides the model's own, by name, each as if it were a model."""
        return {}

    def trained_stacks(self, model: "ModelConfig") -> list["ModelConfig"]:
        """Those of them that the parallel passes split."""
        return []


def require(model: "ModelConfig", part: str, **needed: object) -> None:
    """Raises a `ValueError` unless the model's keys have the values that this part needs."""
    for key, value in needed.items():
        if getattr(model, key) != value:
            spelt = "null" if value is None else str(value).lower()
            raise ValueError(f"{part} needs model.{key}={spelt}.")
