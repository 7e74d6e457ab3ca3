"""The sections of `model` that vary its attention."""

from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt

from bytelatent.core.schema import Section
from bytelatent.models.rope_config import FixedRopeScaling

Fraction = Annotated[float, Field(gt=0, le=1)]


class FullLayersConfig(Section):
    head_dim: PositiveInt | None = None
    """Each of these that is set replaces the model's key of that name, in layers with no window."""
    n_kv_heads: PositiveInt | None = None
    """See head_dim."""
    rope_theta: PositiveFloat | None = None
    """See head_dim."""
    rope_scaling: FixedRopeScaling | None = None
    """See head_dim. Its rope_type is linear, llama3 or yarn."""
    rope_frequency_share: Fraction | None = None
    """See head_dim."""
    values_from_keys: bool | None = None
    """See head_dim."""

    @property
    def replacements(self) -> dict[str, Any]:
        return {key: value for key, value in self if value is not None}


class MlaConfig(Section):
    kv_rank: PositiveInt = 512
    """Width of the latent from which keys and values unfold."""
    query_rank: PositiveInt | None = None
    """The same for queries. Unset, they come straight from the stream."""
    rope_dim: Annotated[int, Field(gt=0, multiple_of=2)] = 64
    """The last so many of model.head_dim rotate. All heads share that part of the key."""
    value_dim: PositiveInt = 128
    """Width of a head's value."""
    rope_interleaved: bool = True
    """Neighbouring dimensions rotate together, rather than the two halves."""
    norm_eps: PositiveFloat = 1e-6
    """Of the latents' norms."""
