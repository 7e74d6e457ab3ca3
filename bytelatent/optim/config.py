"""The `optim` group."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from bytelatent.core.schema import Precision, Section

Beta = Annotated[float, Field(ge=0, lt=1)]


class SpikesConfig(Section):
    factor: Annotated[float, Field(gt=1)] | None = None
    """A gradient norm is a spike if it is not finite, or above this times the recent median."""
    max_skips: PositiveInt = 5
    """Spikes skipped in a row. One more ends the run, or if it is finite, sets a new level."""
    max_rollbacks: NonNegativeInt = 0
    """So many times, go back to the last checkpoint instead, and pass over the data since."""


class MuonConfig(Section):
    lr_ratio: PositiveFloat = 1.0
    """Multiplies optim.lr for its matrices. At 1, an update is about as large as AdamW's."""
    momentum: Beta = 0.95
    """Decay of the gradient's running mean, which is used as Nesterov's."""
    iterations: PositiveInt = 5
    """Of Newton and Schulz's, which orthogonalise an update."""


class OptimConfig(Section):
    name: Literal["adamw", "muon"] = "adamw"
    """muon orthogonalises the updates of the blocks' matrices, and leaves the rest to AdamW."""
    lr: NonNegativeFloat = 3e-4
    """Peak learning rate."""
    weight_decay: NonNegativeFloat = 0.1
    """Applies to every parameter, embeddings too."""
    decay_vectors: bool = True
    """false spares norms and biases the weight decay, as Megatron does."""
    beta1: Beta = 0.9
    """Decay of the gradient's running mean."""
    beta2: Beta = 0.95
    """Decay of the squared gradient's running mean."""
    epsilon: PositiveFloat = 1e-8
    """Added to the root of the second moment."""
    moments_dtype: Precision = "fp32"
    """In which both moments are stored. bf16 halves their memory, and rounds them."""
    clip: PositiveFloat | None = 1.0
    """Largest norm of an update's whole gradient. null turns clipping off."""
    scheduler: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """The rate after the warm-up. wsd holds the peak, then decays linearly."""
    warmup: NonNegativeInt = 2000
    """Updates over which the rate rises from 0."""
    lr_min_ratio: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The rate at which a decay ends, as a share of the peak."""
    decay_fraction: Annotated[float, Field(gt=0, le=1)] = 0.1
    """Share of all steps over which wsd decays."""
    decay_steps: PositiveInt | None = None
    """The step at which the rate reaches its floor, where it then stays. Unset, the last."""
    muon: MuonConfig = MuonConfig()
    spikes: SpikesConfig = SpikesConfig()

    @model_validator(mode="after")
    def _check_use(self) -> Self:
        if self.name != "muon" and self.muon != MuonConfig():
            raise ValueError("The keys of optim.muon need optim.name=muon.")
        if self.scheduler == "constant" and self.decay_steps:
            raise ValueError("A constant rate has no use for optim.decay_steps. Set it to null.")
        return self
