"""The settings of a scale that depend on the kind of run."""

from collections.abc import Mapping
from typing import Any

from bytelatent.config.overrides import keys_given

Values = dict[str, Any]


def apply_cases(values: Values, given: Mapping[str, str]) -> Values:
    """Each case under `where` names a `key`, values that it `is`, and keys to `set` if so.

    Without `is`, the key must merely be set. `experiment` counts as a key. The command line wins.
    """
    for case in values.pop("where", []):
        found = _look_up({"experiment": given.get("experiment")} | values, case["key"].split("."))
        if found in case["is"] if "is" in case else found:
            for key, value in case["set"].items():
                *path, last = key.split(".")
                if last not in keys_given(".".join(path), given):
                    values = _merged(values, key.split("."), value)
    return values


def _look_up(values: Any, path: list[str]) -> Any:
    for name in path:
        values = values.get(name) if isinstance(values, dict) else None
    return values


def _merged(values: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    section = values if isinstance(values, dict) else {}
    return section | {path[0]: _merged(section.get(path[0]), path[1:], value)}
