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
    """
    facts = {"experiment": given.get("experiment")}
    records = look_up(values, ["objective", "records"])
    if records and not OBJECTIVES.is_built_in(str(look_up(values, ["objective", "name"]))):
        # An objective of the user's own is scaled as the built-in one that reads the same records.
        facts["objective.name"] = first_that_reads(str(records))
    for case in values.pop("where", []):
        found = facts.get(case["key"]) or look_up(values, case["key"].split("."))
        if found in case["is"] if "is" in case else found:
            for key, value in case["set"].items():
                *path, last = key.split(".")
                if last not in keys_given(".".join(path), given):
                    values = replaced_at(values, key.split("."), value)
    return values
