"""The base of every config section."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

Precision = Literal["bf16", "fp32"]
Heads = Literal["vocabulary", "value", "both"]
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

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        """Only what differs from the defaults, which a notebook has room for."""
        fields = type(self).model_fields
        return ((key, value) for key, value in self if value != fields[key].default)
