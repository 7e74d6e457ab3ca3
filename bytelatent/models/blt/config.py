"""`model.blt`, and the run's `patching` section."""

import math
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from bytelatent.core.schema import Section

StackName = Literal["encoder", "latent", "entropy"]


class PatcherConfig(Section):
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


class BltConfig(Section):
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


class PatchingConfig(Section):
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

    def room(self, row_bytes: int, patcher: PatcherConfig) -> int:
        mean = row_bytes / patcher.patch_size
        enough = 8 * math.ceil((1.15 * mean + 2 * math.sqrt(mean)) / 8)
        return min(row_bytes, self.max_patches or enough)
