"""The settings of a scale that depend on the kind of run."""

from collections.abc import Mapping
from typing import Any

from bytelatent.config.overrides import keys_given
from bytelatent.core.built_ins import OBJECTIVES
from bytelatent.core.nested import look_up, replaced_at
from bytelatent.objectives.config import first_that_reads

Values = dict[str, Any]


def apply_cases(values: Values, given: Mapping[str, str]) -> Values:
    """Each case under `where` names a `key`, values that it `is`, and keys to `set` if so.

    Without `is`, the key must merely be set. `experiment` counts as a key. The command line wins.
    In place of `set`, a case may list under `shorten` the keys that have an entry for each layer.
    """
    facts = {"experiment": given.get("experiment")}
    records = look_up(values, ["objective", "records"])
    if records and not OBJECTIVES.is_built_in(str(look_up(values, ["objective", "name"]))):
        # An objective of the user's own is scaled as the built-in one that reads the same records.
        facts["objective.name"] = first_that_reads(str(records))
    for case in values.pop("where", []):
        found = facts.get(case["key"]) or look_up(values, case["key"].split("."))
        if found in case["is"] if "is" in case else found:
            changes = case.get("set") or _one_layer_of_each_kind(values, case["shorten"])
            for key, value in changes.items():
                *path, last = key.split(".")
                if last not in keys_given(".".join(path), given):
                    values = replaced_at(values, key.split("."), value)
    return values


def _one_layer_of_each_kind(values: Values, keys: list[str]) -> Values:
    """Patterns that are longer than the model is deep keep each combination of entries once."""
    found = {key: look_up(values, key.split(".")) for key in keys}
    patterns = {
        key: pattern for key, pattern in found.items() if isinstance(pattern, list) and pattern
    }
    length, depth = (
        max(map(len, patterns.values()), default=0),
        look_up(values, ["model", "n_layers"]),
    )
    if not isinstance(depth, int) or length <= depth:
        return {}
    layers = [[each[n % len(each)] for each in patterns.values()] for n in range(length)]
    kinds = [layer for n, layer in enumerate(layers) if layer not in layers[:n]]
    return {key: [kind[at] for kind in kinds] for at, key in enumerate(patterns)}
