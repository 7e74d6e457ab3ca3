"""A Hugging Face architecture as data: how its settings and tensors correspond to ours."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bytelatent.models.blt.config import StackName
from bytelatent.models.config import ModelConfig

SLIDING, FULL = "sliding_attention", "full_attention"
LAYER = "layers.{}."
Settings = dict[str, Any]


class Link(NamedTuple):
    """One of their modules, and ours that it stacks by rows.

    {} stands for a layer's number, and * for an expert's.
    """

    theirs: str
    ours: tuple[str, ...]
    transposed: bool = False
    by_head: bool = False
    """The stack repeats for each head: its query, its key, its value."""
    is_tensor: bool = False
    """The names are a tensor's, not a module's."""
    has_query_latent: bool | None = None
    """If set, the link is only for models of which that is so."""
    scaled_by: str | None = None
    """Their tensor with a factor for each expert, which ours has in it."""
    is_paired: bool = False
    """Neighbouring rows of a head rotate together, rather than its two halves."""
    stack: StackName | None = None
    """The network of a BLT whose heads those are."""


def links_in(theirs_in: str = "", ours_in: str = "", **pairs: str) -> tuple[Link, ...]:
    return tuple(Link(theirs_in + theirs, (ours_in + ours,)) for theirs, ours in pairs.items())


class Dialect(ABC):
    """For a config.json in sections, which says in its own way how layers attend."""

    @abstractmethod
    def flatten(self, theirs: Settings) -> Settings:
        """To the keys that decide the logits."""

    @abstractmethod
    def take(self, left: Settings, ours: Settings) -> Settings:
        """Our settings that `Family.keys` does not give. Removes from `left` what it follows."""

    @abstractmethod
    def nest(self, theirs: Settings, config: ModelConfig) -> Settings:
        """From the values of `Family.keys` to a whole config.json."""

    def caveats(self, theirs: Settings) -> list[str]:
        """A warning for what an export says, but transformers will not do by itself."""
        return []

    def carried_settings(self, theirs: Settings) -> Settings:
        """Those that describe `Family.carried`."""
        return {}

    def blanks(self, config: ModelConfig) -> dict[str, tuple[int, ...]]:
        """The shapes of the zeros that stand in where there is nothing to carry."""
        return {}


@dataclass(frozen=True)
class Family:
    architecture: str
    keys: Mapping[str, tuple[str, Any]]
    """Their key -> ours (several, with spaces between), and their default."""
    links: tuple[Link, ...]
    prefix: str = "model."
    """Before every name but the head's. Some published files leave it out."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Our settings that the architecture implies."""
    only: Mapping[str, Any] = field(default_factory=dict)
    """Their keys of which we support one value."""
    stated: tuple[str, ...] = ()
    """Those of `only` that an export spells out, since servers assume another value."""
    unread: tuple[str, ...] = ()
    """Their keys that do not change the logits."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """An older spelling of their key -> today's."""
    rope_theta: float = 10_000.0
    """Their default."""
    has_draft_layer: bool = False
    """Its files may hold one more layer, for speculative decoding, which is left out."""
    dialect: Dialect | None = None
    carried: tuple[str, ...] = ()
    """How the names begin of their tensors that pass through training unchanged."""

    @property
    def sections(self) -> set[str]:
        """Those of our config that a model of this family has."""
        keys = (key for ours, _ in self.keys.values() for key in ours.split())
        return {key.partition(".")[0] for key in keys if "." in key}

    @property
    def scoring_architecture(self) -> str:
        """The same with a value head."""
        return re.sub("ForCausalLM|LMHeadModel", "ForSequenceClassification", self.architecture)


def sliding_layers(layer_types: list[str], layers: int) -> list[bool]:
    if set(layer_types) - {SLIDING, FULL} or len(layer_types) != layers:
        raise ValueError(f"layer_types must give each layer {SLIDING} or {FULL}.")
    return [kind == SLIDING for kind in layer_types]
