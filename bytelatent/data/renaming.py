"""Recognizes sources by their contents, so that one with a new name goes on from its place."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

# A source's name -> whatever tells its contents from all others.
Identities = Mapping[str, Sequence[Any]]


def find_renamed(then: Identities, now: Identities) -> dict[str, str]:
    """Old name -> new name. Sources with equal contents are paired in the order given."""
    kept = {name for name in now if name in then and list(now[name]) == list(then[name])}
    left: dict[str, list[str]] = defaultdict(list)
    for name, identity in then.items():
        if name not in kept:
            left[repr(list(identity))].append(name)
    renamed = {}
    for name, identity in now.items():
        if name not in kept and (old_names := left[repr(list(identity))]):
            renamed[old_names.pop(0)] = name
    return renamed


def announce(renamed: Mapping[str, str]) -> None:
    for old, new in renamed.items():
        logger.warning("The source %s holds what %s did, and goes on from its place.", new, old)


def under_new_names(values: Mapping[str, Value], renamed: Mapping[str, str]) -> dict[str, Value]:
    """A source whose name another has taken over, and that has no new one, is forgotten."""
    taken = set(renamed.values())
    return {
        renamed.get(name, name): value
        for name, value in values.items()
        if name in renamed or name not in taken
    }


def first_names_after(earlier: Mapping[str, str], renamed: Mapping[str, str]) -> dict[str, str]:
    """Name -> the one that the source began with, where they differ. Its shuffle follows that."""
    names = under_new_names({old: old for old in renamed} | dict(earlier), renamed)
    return {name: first for name, first in names.items() if name != first}
