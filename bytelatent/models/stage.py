"""A pipeline's piece of the decoder."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    layers: range
    """Empty for a stage that is only the embedding, or only the head."""
    is_first: bool = True
    is_last: bool = True
