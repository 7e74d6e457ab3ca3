"""What each key of another trainer is to us."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from functools import cached_property

DASHBOARDS = "Nothing is sent to a dashboard until you set logging.wandb or logging.tensorboard."
BLOCK_SCALED = (
    "float8 has a scale for each row here, and not for each block, so it rounds otherwise. "
    "Routed experts and the head stay in bf16."
)


class Status(StrEnum):
    MAPPED = "mapped"
    IDLE = "without effect"
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class Rule:
    status: Status
    text: str
    """Our key, or the reason."""
    harmless: tuple[str, ...] = ()
    """The values at which an unsupported key asks for nothing new."""


@dataclass(frozen=True)
class Table:
    """Names are parted by spaces. `*` in one matches any text."""

    copied: Mapping[str, str]
    """Their key -> ours, which takes the value as it is."""
    derived: Mapping[str, str]
    """Our key -> the names that code works it out from."""
    idle: Mapping[str, str]
    """Reason -> names."""
    unsupported: Mapping[str, str]
    """Reason -> names, each with its harmless values, as in `optimizer=adam|adamw`."""
    prefix: str = ""
    """What a recipe writes before each name."""

    @cached_property
    def rules(self) -> dict[str, Rule]:
        rules = {name: Rule(Status.MAPPED, ours) for name, ours in self.copied.items()}
        groups = zip(Status, (self.derived, self.idle, self.unsupported), strict=True)
        for status, group in groups:
            for text, entries in group.items():
                for entry in entries.split():
                    name, _, values = entry.partition("=")
                    assert name not in rules, f"{name} has two rules"
                    rules[name] = Rule(status, text, tuple(values.split("|")) if values else ())
        return rules

    def rule_of(self, key: str) -> Rule | None:
        matching = (rule for name, rule in self.rules.items() if fnmatchcase(key, name))
        return self.rules.get(key) or next(matching, None)
