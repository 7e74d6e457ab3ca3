"""A Hugging Face architecture as data: how its settings and tensors correspond to ours."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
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
    repeats: Callable[[ModelConfig], int] | None = None
    """So many times the stack repeats: for each head, say, its query, its key and its value."""
    is_tensor: bool = False
    """The names are a tensor's, not a module's."""
    when: Callable[[ModelConfig], bool] | None = None
    """If set, the link is only for models of which that is so."""
    is_copy: bool = False
    """Their files have the tensor a second time here. It is written, and not read."""
    scaled_by: str | None = None
    """Their tensor with a factor for each expert, which ours has in it."""
    is_paired: bool = False
    """Neighbouring rows of a head rotate together, rather than its two halves."""
    stack: StackName | None = None
    """The network of a BLT whose heads those are."""


def links_in(theirs_in: str = "", ours_in: str = "", **pairs: str) -> tuple[Link, ...]:
    return tuple(Link(theirs_in + theirs, (ours_in + ours,)) for theirs, ours in pairs.items())


def without(keys: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in keys.items() if name not in names}


class Rule:
    """For settings of theirs that do not correspond to ours one to one."""

    def read(self, left: Settings, ours: Settings) -> Settings:
        """Our settings, by dotted keys. Removes from `left` the keys of theirs that it follows.

        `ours` has what `Family.keys` and the earlier rules have given.
        """
        return {}

    def write(self, config: ModelConfig) -> Settings:
        """Their settings. Raises a `ValueError` with what the family cannot have."""
        return {}


class Multimodal(NamedTuple):
    """A model of theirs whose `text_config` is of some family. Only that part is read."""

    model_type: str
    architecture: str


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
    """How the settings and tensors of one `model_type` of transformers correspond to ours."""

    architecture: str
    """The class in transformers."""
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
    rules: tuple[Rule, ...] = ()
    other_links: tuple[Link, ...] = ()
    """Where a file has these names instead, they are read."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """How some files' names begin -> how the links' do."""
    left_out: tuple[str, ...] = ()
    """How the names begin of their tensors that are of no use for text, and are not read."""
    has_draft_layer: bool = False
    """Its files may hold more layers, for multi-token prediction."""
    draft_links: tuple[Link, ...] = ()
    """What such a layer has besides a block. Without these, it is always left out."""
    multimodal: Multimodal | None = None
    has_reward_class: bool = True
    """Whether transformers has it with a value head."""
    reward_class: str | None = None
    """The name of that class, unless it follows from `architecture`."""
    dialect: Dialect | None = None
    carried: tuple[str, ...] = ()
    """How the names begin of their tensors that pass through training unchanged."""

    @property
    def sections(self) -> set[str]:
        """Those of our config that a model of this family has."""
        keys = (key for ours, _ in self.keys.values() for key in ours.split())
        return {key.partition(".")[0] for key in keys if "." in key} - {"part_options"}

    @property
    def scoring_architecture(self) -> str:
        """The same with a value head."""
        usual = re.sub("ForCausalLM|LMHeadModel", "ForSequenceClassification", self.architecture)
        return self.reward_class or usual


def sliding_layers(layer_types: list[str], layers: int) -> list[bool]:
    if set(layer_types) - {SLIDING, FULL} or len(layer_types) != layers:
        raise ValueError(f"layer_types must give each layer {SLIDING} or {FULL}.")
    return [kind == SLIDING for kind in layer_types]
