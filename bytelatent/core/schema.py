"""The base of every config section."""

from collections.abc import Container, Iterator
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict

Precision = Literal["bf16", "fp32"]
Heads = Literal["vocabulary", "value", "both"]
# Of a checkpoint: its weights after its last step, or their running average.
Weights = Literal["last", "average"]
# Where an outcome reward model is read: at a text's last token, or at its reply's terminator.
RewardToken = Literal["last", "terminator"]
# Between a target distribution and a model's. jsd is the generalized Jensen-Shannon divergence.
Divergence = Literal["forward_kl", "reverse_kl", "jsd"]
# What an objective takes from a record.
RecordKind = Literal["text", "demonstrations", "pairs", "outcomes", "steps", "prompts", "canvases"]


class Section(BaseModel):
    """The only home of a component's types, defaults and help text (a docstring below each key)."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,  # YAML reads `name: 7` as a number
        use_attribute_docstrings=True,
    )

    free_on_resume: ClassVar[tuple[str, ...]] = ()
    """Its keys that leave what is learned alone, besides those in `config/resume.py`."""
    decisive_on_resume: ClassVar[tuple[str, ...]] = ()
    """Its keys that change what is learned, though the section around it is free. * is all."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        """A key that is declared again, for another default, keeps its help."""
        for base in (each for each in cls.__bases__ if issubclass(each, Section)):
            for key, field in base.model_fields.items():
                own = cls.model_fields[key]
                own.description = own.description or field.description

    def changed_keys(self, among: Container[str] | None = None) -> list[str]:
        """Those that differ from their defaults."""
        changed = (key for key, value in self if value != type(self).model_fields[key].default)
        return [key for key in changed if among is None or key in among]

    def named_sections(self, prefix: str = "") -> Iterator[tuple[str, "Section"]]:
        """Itself and all sections within it, each with the prefix of its keys."""
        yield prefix, self
        for key, value in self:
            if isinstance(value, Section):
                yield from value.named_sections(f"{prefix}{key}.")

    def caveats(self) -> Iterator[str]:
        """A warning for each setting that is allowed, but will not do what it seems to."""
        return iter(())

    def models_to_read(self, is_resumed: bool) -> list[str]:
        """The paths among its keys whose models the run will read."""
        return []

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        """No more than a notebook has room for."""
        return ((key, getattr(self, key)) for key in self.changed_keys())
