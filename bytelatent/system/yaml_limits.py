"""Refuses a config that would take minutes, or all memory, to expand.

A few hundred bytes of aliases or interpolations can stand for billions of values.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from bytelatent.core.errors import UserError

MOST_BYTES = 4 * 2**20
MOST_VALUES = 100_000
MOST_REPEATED_VALUES = 5_000
DEEPEST_NESTING = 32

_Place = tuple[str, ...]
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")


@dataclass
class _Node:
    """A mapping, list or scalar, with its aliases expanded."""

    anchor: str | None = None
    values: int = 1
    depth: int = 0


def check_yaml(content: str | bytes, source: object) -> None:
    """It builds none of the values. Invalid YAML is left for its reader to report."""
    if len(content) > MOST_BYTES:
        raise _too_much(source, f"is larger than {MOST_BYTES // 2**20} MB")
    with suppress(yaml.YAMLError):
        _check_events(yaml.parse(content, yaml.SafeLoader), source)


def _check_events(events: Iterator[yaml.Event], source: object) -> None:
    open_nodes, anchored = [_Node()], dict[str | None, _Node]()
    written = repeated = 0
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append(_Node(event.anchor))
            depth = 0
        elif isinstance(event, yaml.NodeEvent | yaml.CollectionEndEvent):
            if isinstance(event, yaml.AliasEvent):
                if any(event.anchor == each.anchor for each in open_nodes):
                    raise _too_much(source, f"has the alias *{event.anchor} within its own value")
                node = anchored.get(event.anchor, _Node())
                repeated += node.values
            else:
                node = (
                    _Node(event.anchor) if isinstance(event, yaml.NodeEvent) else open_nodes.pop()
                )
                anchored[node.anchor] = node
                written += 1
            parent, depth = open_nodes[-1], node.depth
            parent.values += node.values
            parent.depth = max(parent.depth, node.depth + 1)
        else:
            continue

        if len(open_nodes) - 1 + depth > DEEPEST_NESTING:
            raise _too_much(source, f"is nested more than {DEEPEST_NESTING} levels deep")
        if repeated > MOST_REPEATED_VALUES:
            raise _too_much(source, f"repeats more than {MOST_REPEATED_VALUES:,} values by aliases")
        if written > MOST_VALUES:
            raise _too_much(source, f"has more than {MOST_VALUES:,} keys and values")


def check_interpolations(config: dict[str, Any], source: object) -> None:
    """Follows each `${key}` of an unresolved config as OmegaConf would, and counts the visits."""
    visits = 0

    def visit(value: Any, place: _Place, via: tuple[_Place, ...]) -> None:
        nonlocal visits
        visits += bool(via)
        if visits > MOST_REPEATED_VALUES:
            raise _too_much(
                source, f"repeats more than {MOST_REPEATED_VALUES:,} values by ${{...}}"
            )
        if len(via) > DEEPEST_NESTING:
            raise _too_much(source, f"has a chain of more than {DEEPEST_NESTING} ${{...}}")
        for key, inner in _children(value).items():
            visit(inner, (*place, key), via)
        for target in _targets(value, place):
            if target not in via:  # OmegaConf reports a cycle itself.
                visit(_at(config, target), target, (*via, target))

    visit(config, (), ())


def _children(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        value = dict(enumerate(value))
    return {str(key): inner for key, inner in value.items()} if isinstance(value, dict) else {}


def _targets(value: Any, place: _Place) -> Iterator[_Place]:
    for dots, path in _REFERENCE.findall(value) if isinstance(value, str) else ():
        start = place[: -len(dots)] if dots else ()
        yield (*start, *re.findall(r"[\w-]+", path))


def _at(config: Any, place: _Place) -> Any:
    for key in place:
        config = _children(config).get(key)
    return config


def _too_much(source: object, fault: str) -> UserError:
    return UserError(f"{source} {fault}, which is past the limit for a config. Simplify it.")
