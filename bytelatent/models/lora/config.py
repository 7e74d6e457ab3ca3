"""The `lora` section."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from bytelatent.core.schema import Section

Target = Literal["query", "key", "value", "out", "gate", "up", "down", "experts"]
_THEIR_NAMES = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "o_proj": "out"}
_THEIR_NAMES |= {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
_THEIR_NAMES |= {"embed_tokens": "embedding", "lm_head": "output"}


class LoraConfig(Section):
    rank: PositiveInt | None = None
    """Of the adapters. Setting it turns LoRA on, and freezes the rest of the model."""
    alpha: PositiveFloat = 32.0
    """An adapter's output is multiplied by alpha / rank."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Of each adapter's input."""
    targets: Annotated[list[Target], Field(min_length=1)] = list(get_args(Target)[:-1])
    """The blocks' matrices that get one: query, key, value, out, gate, up, down, experts."""
    trained: list[str] = []
    """Modules that are trained in full as well, such as embedding, output, norm or layers.3."""
    load: str | None = None
    """A PEFT folder, or a LoRA run or checkpoint, whose adapters these start from."""
    save_base: bool = False
    """Checkpoints hold the frozen weights too, and so do not need init_from's files."""
    quantize: Literal["nf4"] | None = None
    """QLoRA: keep the blocks' frozen matrices in 4 bits."""
    block_size: Literal[16, 32, 64, 128] = 64
    """QLoRA: weights that share a scale."""
    local_layers: NonNegativeInt = 0
    """LU-LoRA: the adapters of so many first blocks learn by a local rule, without gradients."""
    local_lr: PositiveFloat = 1.25e-6
    """LU-LoRA: that rule's rate."""
    local_lr_ratio: PositiveFloat = 1.0
    """LU-LoRA: multiplies it for each adapter's second matrix."""

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank or 1)

    @property
    def saves_only_adapters(self) -> bool:
        return self.rank is not None and not self.save_base

    def is_trained(self, parameter: str) -> bool:
        """A value head and a canvas's entry may have nothing to start from, so they always are."""
        modules = ("adapter", "score", "canvas", *self.trained)
        return self.rank is None or any(f".{name}." in f".{parameter}." for name in modules)

    @field_validator("targets", "trained", mode="before")
    @classmethod
    def _take_hugging_faces_names(cls, names: Any) -> Any:
        if not isinstance(names, list):
            return names
        return [_THEIR_NAMES.get(name, name) if isinstance(name, str) else name for name in names]

    @model_validator(mode="after")
    def _check_use(self) -> Self:
        changed = self.changed_keys()
        if changed and self.rank is None:
            raise ValueError(f"lora.{changed[0]} does nothing while LoRA is off. Set lora.rank.")
        for key, switch in (
            ("block_size", "quantize"),
            ("local_lr", "local_layers"),
            ("local_lr_ratio", "local_layers"),
        ):
            if key in changed and switch not in changed:
                raise ValueError(f"lora.{key} does nothing without lora.{switch}. Set that too.")
        if self.local_layers and "experts" in self.targets:
            raise ValueError("LU-LoRA has no rule for experts. Take them out of lora.targets.")
        if self.quantize and self.save_base:
            raise ValueError("Quantized weights are not saved. Set lora.save_base=false.")
        return self

    def models_to_read(self, is_resumed: bool) -> list[str]:
        return [self.load] if self.load and not is_resumed else []
