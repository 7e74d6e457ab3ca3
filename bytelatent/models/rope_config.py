"""Ways to stretch rotary positions over a longer context, with Hugging Face's names."""

import math
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from bytelatent.core.schema import Section


class _Scaling(Section):
    factor: PositiveFloat
    """How many times longer the context is than the original."""

    @property
    def amplitude(self) -> float:
        """Multiplies the rotated part of queries and keys."""
        return 1.0


class LinearScaling(_Scaling):
    rope_type: Literal["linear"]
    """One of linear, llama3, yarn or longrope."""


class _FromOriginalLength(_Scaling):
    original_max_position_embeddings: PositiveInt
    """The context length before scaling."""


class Llama3Scaling(_FromOriginalLength):
    rope_type: Literal["llama3"]
    low_freq_factor: PositiveFloat = 1.0
    """llama3: pairs that turn fewer times than this in the original context are slowed fully."""
    high_freq_factor: PositiveFloat = 4.0
    """llama3: pairs that turn more often than this are left alone."""


class YarnScaling(_FromOriginalLength):
    rope_type: Literal["yarn"]
    beta_slow: PositiveFloat = 1.0
    """yarn: pairs that turn fewer times than this in the original context are slowed fully."""
    beta_fast: PositiveFloat = 32.0
    """yarn: pairs that turn more often than this are left alone."""
    truncate: bool = True
    """yarn: round those two bounds outward to whole pairs."""
    mscale: float | None = None
    """yarn: with mscale_all_dim, sets the amplitude as DeepSeek does."""
    mscale_all_dim: float | None = None
    """yarn: see mscale."""
    attention_factor: PositiveFloat | None = None
    """yarn: the rotation's amplitude. Unset, it follows from the factor."""

    @property
    def amplitude(self) -> float:
        growth = 0.1 * math.log(max(self.factor, 1.0))
        if self.mscale and self.mscale_all_dim:
            derived = (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        else:
            derived = 1 + growth
        return self.attention_factor or derived


class LongRopeScaling(_FromOriginalLength):
    rope_type: Literal["longrope"]
    short_factor: list[PositiveFloat]
    """longrope: what slows each pair in a row that fits the original context."""
    long_factor: list[PositiveFloat]
    """longrope: the same for a longer row."""
    attention_factor: PositiveFloat | None = None
    """longrope: the rotation's amplitude. Unset, it follows from the factor."""

    @property
    def amplitude(self) -> float:
        growth = math.log(max(self.factor, 1.0), self.original_max_position_embeddings)
        return self.attention_factor or math.sqrt(1 + growth)


RopeScaling = Annotated[
    LinearScaling | Llama3Scaling | YarnScaling | LongRopeScaling, Field(discriminator="rope_type")
]
# Those that rotate a row the same way, however long it is.
FixedRopeScaling = Annotated[
    LinearScaling | Llama3Scaling | YarnScaling, Field(discriminator="rope_type")
]
