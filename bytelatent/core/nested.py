"""Settings as nested dictionaries, and their dotted keys. Nothing is changed in place."""

from collections.abc import Container, Mapping, Sequence
from typing import Any


def leaves(
    values: Mapping[Any, Any], whole: Container[str] = (), above: str = ""
) -> dict[str, Any]:
    """Dotted key -> value. An empty section counts as one value, as do those named in `whole`."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{above}{name}"
        is_section = isinstance(value, dict) and value and key not in whole
        flat |= leaves(value, whole, f"{key}.") if is_section else {key: value}
    return flat


def look_up(values: Any, path: Sequence[str]) -> Any:
    """None if it is not there."""
    for name in path:
        values = values.get(name) if isinstance(values, dict) else None
    return values


def has_path(values: Any, path: Sequence[str]) -> bool:
    """Even if its value is None."""
    section = look_up(values, path[:-1])
    return isinstance(section, dict) and path[-1] in section


def merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: merged(old.get(key), value) for key, value in new.items()}


def merged_at(values: Any, path: Sequence[str], new: Any) -> Any:
    for name in reversed(path):
        new = {name: new}
    return merged(values, new)


def replaced_at(values: Any, path: Sequence[str], new: Any) -> Any:
    return merged_at(merged_at(values, path, None), path, new)
