"""`model.blt`, and the run's `patching` section."""

import math
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from bytelatent.core.schema import Section
from bytelatent.models.network import NetworkConfig, require

if TYPE_CHECKING:
    from bytelatent.models.config import ModelConfig

StackName = Literal["encoder", "latent", "entropy"]


class PatcherConfig(Section):
    decisive_on_resume = ("patch_size",)

    rule: Literal["global", "monotonic", "combined", "space", "static"] = "global"
    """A patch ends at a high entropy, at a rise, at both, at a space, or every patch_size bytes."""
    patch_size: Annotated[float, Field(ge=1)] = 4.5
    """The mean number of bytes in a patch: aimed for, or with the rule space, expected."""
    threshold: float | None = None
    """In nats: of the entropy, or for monotonic of its rise. Unset, calibrated to patch_size."""
    min_rise: float = 0.0
    """combined: by how much the entropy must rise as well."""
    max_patch_size: PositiveInt | None = None
    """A longer patch is cut after every so many bytes."""

    @property
    def needs_entropies(self) -> bool:
        return self.rule not in ("space", "static")

    def in_effect(self) -> dict[str, Any]:
        """What decides the patches."""
        return self.model_dump() | ({} if self.rule == "static" else {"patch_size": None})

    @model_validator(mode="after")
    def _check_use(self) -> Self:
        if self.rule == "static" and self.patch_size % 1:
            raise ValueError("Static patches need a whole patcher.patch_size, such as 4.")
        if self.threshold is not None and not self.needs_entropies:
            raise ValueError(f"patcher.threshold does nothing with the rule {self.rule}.")
        if self.min_rise and self.rule != "combined":
            raise ValueError("patcher.min_rise needs patcher.rule=combined.")
        is_calibrated = self.needs_entropies and self.threshold is None
        if is_calibrated and self.patch_size > (self.max_patch_size or math.inf):
            raise ValueError("patcher.patch_size cannot be reached. Raise patcher.max_patch_size.")
        return self


class EncoderConfig(Section):
    n_layers: PositiveInt = 1
    """Number of blocks. The other keys replace the model's, which are the local decoder's."""
    n_heads: PositiveInt | None = None
    """Unset, the model's."""
    n_kv_heads: PositiveInt | None = None
    """Unset, as many as query heads; or with the model's heads, the model's."""
    ffn_dim: PositiveInt | None = None
    """Unset, derived from the width; or with the model's width, the model's."""
    rope_theta: PositiveFloat | None = None
    """Unset, the model's."""
    norm_eps: PositiveFloat | None = None
    """Unset, the model's."""


class LatentConfig(EncoderConfig):
    n_layers: PositiveInt = 8
    """Number of blocks."""
    dim: PositiveInt | None = None
    """Unset, the model's."""


class EntropyConfig(LatentConfig):
    sliding_window: PositiveInt | None = 512
    """Bytes that a query sees."""


class BltConfig(NetworkConfig):
    name = "blt"
    title = "A BLT"
    has_pipeline_and_context_axes = False
    has_branches = False  # A patch may straddle the start of one.
    packs_prompts = False  # The patcher must see each row's own bytes.
    reads_bytes = True
    has_peft_format = False
    adjustable_keys = ("patcher.patch_size",)  # It only sizes the rows.

    encoder: EncoderConfig = EncoderConfig()
    """The local encoder, of the model's width and window."""
    latent: LatentConfig = LatentConfig()
    """The transformer over patches."""
    entropy: EntropyConfig = EntropyConfig()
    """The frozen Llama that the patcher consults. patching.entropy_model brings its own sizes."""
    patcher: PatcherConfig = PatcherConfig()
    vectors_per_patch: PositiveInt = 2
    """Of the local width, that a patch is pooled into, and that bytes read it as."""
    read_in_every_layer: bool = True
    """false lets only the local decoder's first layer read the patches."""
    hash_lengths: list[PositiveInt] = [3, 4, 5, 6, 7, 8]
    """The n-grams whose embeddings are added to a byte's."""
    hash_rows: PositiveInt = 500_002
    """Of each length's table."""

    @property
    def stacks(self) -> tuple[StackName, ...]:
        return get_args(StackName)[: 2 + self.patcher.needs_entropies]

    def stack_of(self, model: "ModelConfig", name: StackName) -> "ModelConfig":
        """One of its other networks. The entropy model is a plain Llama, whatever they are."""
        own = getattr(self, name)
        changes = {"sliding_window": None, "window_pattern": "S"} if name == "latent" else {}
        changes |= {key: value for key, value in own if value or key == "sliding_window"}
        for size, derived in (("dim", "ffn_dim"), ("n_heads", "n_kv_heads")):
            if changes.get(size, getattr(model, size)) != getattr(model, size):
                changes = {derived: None, "head_dim": None} | changes
        if name != "entropy":
            return model.model_copy(update=changes | {"blt": None})
        kept = {*type(own).model_fields, "vocab_size", "max_seqlen", "multiple_of", "attn_impl"}
        return type(model)().model_copy(update=model.model_dump(include=kept) | changes)

    def other_stacks(self, model: "ModelConfig") -> dict[str, "ModelConfig"]:
        return {name: self.stack_of(model, name) for name in self.stacks}

    def trained_stacks(self, model: "ModelConfig") -> list["ModelConfig"]:
        return [self.stack_of(model, "encoder"), self.stack_of(model, "latent")]

    def check(self, model: "ModelConfig") -> None:
        absent = dict.fromkeys(("moe", "mla", "kv_share_factor", "full_layers", "diffusion"))
        plain = {"positions": "rope", "rope_scaling": None, "heads": "vocabulary"}
        require(model, self.title, **absent, **plain)

    def in_effect(self, model: "ModelConfig") -> dict[str, Any]:
        settings = self.model_dump(exclude={"entropy"})
        settings["patcher"] = self.patcher.in_effect()
        for name, stack in self.other_stacks(model).items():
            whole = stack.architecture()
            settings[name] = {key: whole[key] for key, _ in getattr(self, name)}
        return settings


class PatchingConfig(Section):
    free_on_resume = (
        *("entropy_model", "entropy_steps", "entropy_lr", "entropy_on_one_rank"),
        "calibration_rows",
    )

    entropy_model: str | None = None
    """A model from +experiment=blt_entropy. Unset, a BLT first trains one, in dump_dir/entropy."""
    entropy_steps: PositiveInt = 10_000
    """Of that training, if there is one. It has the run's data, batch and layout."""
    entropy_lr: PositiveFloat = 4e-4
    """Its peak learning rate."""
    entropy_on_one_rank: bool = False
    """Train it on the first rank alone, so that every layout gets the same one, bit for bit."""
    calibration_rows: PositiveInt = 256
    """Rows of training data from which the threshold is found, unless it is given."""
    max_patches: PositiveInt | None = None
    """In a row. Later bytes read no patch. Unset, a little more than the mean."""

    def models_to_read(self, is_resumed: bool) -> list[str]:
        return [self.entropy_model] if self.entropy_model and not is_resumed else []

    def room(self, row_bytes: int, patcher: PatcherConfig) -> int:
        mean = row_bytes / patcher.patch_size
        enough = 8 * math.ceil((1.15 * mean + 2 * math.sqrt(mean)) / 8)
        return min(row_bytes, self.max_patches or enough)
