"""The options of the built-in mixers, which go under `model.part_options.NAME`."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from bytelatent.core.errors import did_you_mean
from bytelatent.core.schema import Section

if TYPE_CHECKING:
    from bytelatent.models.config import ModelConfig

ConvSize = Annotated[int, Field(ge=2)] | None
_FEWEST_HEADS = 4  # so that tensor and context ranks can share out even a small model's


class MixerOptions(Section):
    only_initial: ClassVar[set[str]] = set()
    """Its keys that leave alone what given weights compute."""

    def sized_for(self, model: "ModelConfig") -> Self:
        """With every size that was left open. Raises a `ValueError` if they do not fit."""
        raise NotImplementedError

    @property
    def divided(self) -> dict[str, int]:
        """The sizes that tensor and context ranks share out, by their keys."""
        raise NotImplementedError

    @property
    def inner_width(self) -> int:
        """Of the output matrix's input."""
        raise NotImplementedError

    @property
    def projected_width(self) -> int:
        """Of the outputs of all its other matrices."""
        raise NotImplementedError

    def saved_bytes(self, value_bytes: int, is_compiled: bool) -> float:
        """For each token, until the backward pass. It is an estimate, for the planner."""
        raise NotImplementedError

    def _with(self, **sizes: int) -> Self:
        return self.model_copy(update=sizes)


class DeltaNetOptions(MixerOptions):
    n_key_heads: PositiveInt | None = None
    """Heads of queries and keys. Unset, so many that together they are as wide as the model."""
    n_value_heads: PositiveInt | None = None
    """Heads of values, each with a state. Unset, as many as of keys."""
    key_dim: PositiveInt | None = None
    """Width of a key. Unset, about 128, and less in a model that would have under 4 heads."""
    value_dim: PositiveInt | None = None
    """Width of a value. Unset, a key's."""
    conv_size: ConvSize = 4
    """Tokens that the convolution before the recurrence sees. null leaves it out."""

    def sized_for(self, model: "ModelConfig") -> Self:
        key_heads, key_dim = _heads_and_width(model.dim, self.n_key_heads, self.key_dim, 128)
        value_heads = self.n_value_heads or key_heads
        if value_heads % key_heads:
            raise ValueError(f"its {key_heads} key heads must divide n_value_heads={value_heads}")
        return self._with(
            n_key_heads=key_heads,
            n_value_heads=value_heads,
            key_dim=key_dim,
            value_dim=self.value_dim or key_dim,
        )

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Key heads, key width, value heads and value width."""
        assert self.n_key_heads and self.key_dim and self.n_value_heads and self.value_dim
        return self.n_key_heads, self.key_dim, self.n_value_heads, self.value_dim

    @property
    def divided(self) -> dict[str, int]:
        return {"n_key_heads": self.sizes[0]}

    @property
    def inner_width(self) -> int:
        return self.sizes[2] * self.sizes[3]

    @property
    def projected_width(self) -> int:
        key_heads, key_dim, heads, _ = self.sizes
        return 2 * (key_heads * key_dim + self.inner_width + heads)

    def saved_bytes(self, value_bytes: int, is_compiled: bool) -> float:
        key_heads, key_dim, heads, value_dim = self.sizes
        of_keys, of_values, of_chunks = (4, 5, 3) if is_compiled else (14, 12, 5)
        activations = of_keys * key_heads * key_dim + 2 * heads * key_dim
        activations += of_values * heads * value_dim
        states = value_bytes * heads * key_dim * value_dim / 64
        in_fp32 = of_chunks * 64 * heads + 4 * key_heads * key_dim * (not is_compiled)
        return value_bytes * activations + states + 4 * in_fp32


class Mamba2Options(MixerOptions):
    only_initial: ClassVar[set[str]] = {"initial_rates", "initial_steps"}

    n_heads: PositiveInt | None = None
    """Heads, each with a state. Unset, so many that together they are twice the model's width."""
    head_dim: PositiveInt | None = None
    """Width of a head. Unset, about 64, and less in a model that would have under 4 heads."""
    state_dim: PositiveInt | None = None
    """Numbers in the state for each channel: the width of B and C. Unset, 128, or dim if less."""
    n_groups: PositiveInt = 1
    """Groups of heads that share B and C."""
    norm_by_group: bool = True
    """The gated norm takes each group by itself. Lingua's takes all together."""
    conv_size: ConvSize = 4
    """Tokens that the convolution before the recurrence sees. null leaves it out."""
    conv_bias: bool = True
    """A bias in the convolution."""
    projection_bias: bool = False
    """Biases in the matrices."""
    step_bias: bool = True
    """dt_bias: a bias of each head's step size."""
    min_step: NonNegativeFloat = 0.0
    """The step size is clamped to at least this."""
    max_step: PositiveFloat | None = None
    """And to at most this."""
    initial_rates: tuple[PositiveFloat, PositiveFloat] = (1.0, 16.0)
    """-A, the rate at which a head forgets, starts uniformly between these."""
    initial_steps: tuple[PositiveFloat, PositiveFloat] = (0.001, 0.1)
    """step_bias starts the step size between these, evenly on a log scale."""

    def sized_for(self, model: "ModelConfig") -> Self:
        heads, head_dim = _heads_and_width(2 * model.dim, self.n_heads, self.head_dim, 64)
        if heads % self.n_groups:
            raise ValueError(f"n_groups={self.n_groups} must divide its {heads} heads")
        if self.max_step and self.max_step <= self.min_step:
            raise ValueError("max_step must be more than min_step")
        for key in ("initial_rates", "initial_steps"):
            lowest, highest = getattr(self, key)
            if lowest > highest:
                raise ValueError(f"{key} needs its smaller number first")
        sized = self._with(
            n_heads=heads, head_dim=head_dim, state_dim=self.state_dim or min(128, model.dim)
        )
        return sized._with(norm_by_group=True) if self.n_groups == 1 else sized

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Heads, their width, and the state's."""
        assert self.n_heads and self.head_dim and self.state_dim
        return self.n_heads, self.head_dim, self.state_dim

    @property
    def divided(self) -> dict[str, int]:
        """A lone group is copied to each rank."""
        return {"n_heads": self.sizes[0]} if self.n_groups == 1 else {"n_groups": self.n_groups}

    @property
    def inner_width(self) -> int:
        return self.sizes[0] * self.sizes[1]

    @property
    def projected_width(self) -> int:
        heads, _, state_dim = self.sizes
        return 2 * (self.inner_width + self.n_groups * state_dim) + heads

    def saved_bytes(self, value_bytes: int, is_compiled: bool) -> float:
        heads, _, state_dim = self.sizes
        of_values, of_groups, of_chunks = (6, 4, 0.5) if is_compiled else (9, 10, 2)
        activations = of_values * self.inner_width + of_groups * self.n_groups * state_dim
        states = (4 + value_bytes) * self.inner_width * state_dim / 64
        in_fp32 = of_chunks * 64 * heads + 3.5 * self.inner_width * (not is_compiled)
        return value_bytes * activations + states + 4 * in_fp32


class MinRnnOptions(MixerOptions):
    widening: ClassVar[float] = 2
    projections: ClassVar[int] = 3
    convolutions: ClassVar[int] = 1
    kept_in_fp32: ClassVar[int] = 4
    """Tensors of its width, for an uncompiled backward pass."""

    width: PositiveInt | None = None
    """Channels of the state. Unset, 2 * dim, rounded up to model.multiple_of."""
    conv_size: ConvSize = None
    """Tokens that a convolution before the gates sees. Lingua's recipes have 4."""

    def sized_for(self, model: "ModelConfig") -> Self:
        multiples = -(-int(self.widening * model.dim) // model.multiple_of)
        return self._with(width=self.width or multiples * model.multiple_of)

    @property
    def divided(self) -> dict[str, int]:
        return {"width": self.inner_width}

    @property
    def inner_width(self) -> int:
        assert self.width
        return self.width

    @property
    def projected_width(self) -> int:
        return self.projections * self.inner_width

    def saved_bytes(self, value_bytes: int, is_compiled: bool) -> float:
        if is_compiled:
            return self.inner_width * ((self.projections + 1) * value_bytes + 8)
        tensors = 3.5 + 3 * self.convolutions * bool(self.conv_size)
        return self.inner_width * (tensors * value_bytes + 4 * self.kept_in_fp32)


class MinLstmOptions(MinRnnOptions):
    projections: ClassVar[int] = 4
    convolutions: ClassVar[int] = 2
    kept_in_fp32: ClassVar[int] = 7


class HawkOptions(MinRnnOptions):
    widening: ClassVar[float] = 4 / 3
    projections: ClassVar[int] = 4
    kept_in_fp32: ClassVar[int] = 11

    width: PositiveInt | None = None
    """Channels of the state. Unset, 4/3 of dim, rounded up to model.multiple_of."""
    conv_size: ConvSize = 4
    """Tokens that the convolution before the recurrence sees. null leaves it out."""
    n_heads: PositiveInt = 1
    """So many runs of channels share one set of decay rates, as in Lingua."""

    def sized_for(self, model: "ModelConfig") -> Self:
        sized = super().sized_for(model)
        if sized.inner_width % self.n_heads:
            raise ValueError(f"n_heads={self.n_heads} must divide its width, {sized.width}")
        return sized


MIXER_OPTIONS: dict[str, type[MixerOptions]] = {
    "gated_deltanet": DeltaNetOptions,
    "mamba2": Mamba2Options,
    "min_gru": MinRnnOptions,
    "min_lstm": MinLstmOptions,
    "hawk": HawkOptions,
}


def sized_options(name: str, options: dict[str, Any], model: "ModelConfig") -> MixerOptions:
    """Raises a `ValueError` that names the key."""
    section, key = MIXER_OPTIONS[name], f"model.part_options.{name}"
    for unknown in options.keys() - section.model_fields.keys():
        known = list(section.model_fields)
        advice = did_you_mean(unknown, known) or f" These are: {', '.join(known)}."
        raise ValueError(f"{key} has no option {unknown}.{advice}")
    try:
        return section.model_validate(options).sized_for(model)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{key}.{problem['loc'][0]}: {problem['msg']}.") from None
    except ValueError as error:
        raise ValueError(f"{key}: {error}.") from None


def _heads_and_width(
    total: int, heads: int | None, width: int | None, usual_width: int
) -> tuple[int, int]:
    if heads is None:
        heads = max(1, total // width) if width else max(_FEWEST_HEADS, total // usual_width)
    return heads, width or max(1, total // heads)
