"""Completes the `objective` section where it names an objective of the user's own."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, get_args

from bytelatent.core.built_ins import OBJECTIVES
from bytelatent.core.errors import UserError
from bytelatent.objectives.base_config import OwnRecords
from bytelatent.objectives.config import SECTIONS, OwnObjectiveConfig


class Replaced(NamedTuple):
    """The built-in objective whose place the user's takes."""

    name: str
    by_command_line: bool


def with_needs_of_own_objective(
    values: dict[str, Any], given: Collection[str], find_replaced: Callable[[], Replaced]
) -> dict[str, Any]:
    """Writes into the section what the objective reads, so that no later reader needs its class.

    The class may say so itself. Otherwise it takes over from the objective whose place it takes,
    as in `+experiment=sft objective.name=mine`. `given` has the keys on the command line.
    """
    name = str(values.get("name"))
    if OBJECTIVES.is_built_in(name):
        return values
    objective = OBJECTIVES.find(name, "objective.name")
    replaced_name, by_command_line = find_replaced()
    replaced = SECTIONS.get(replaced_name, SECTIONS["next_token"])
    records = values.get("records") or getattr(objective, "reads", replaced.reads)
    if records not in get_args(OwnRecords):
        raise UserError(
            f"The objective {name} would read {records}, and one of your own can read "
            f"{', '.join(get_args(OwnRecords))}. Set objective.records to one of those."
        )
    takes_over = records == replaced.reads
    has_reference = getattr(objective, "needs_reference", takes_over and replaced().needs_reference)
    idle = replaced.model_fields.keys() - OwnObjectiveConfig.model_fields.keys() - set(given)
    if not by_command_line:  # A key that stands beside the name is meant for it, and is refused.
        idle = {key for key in idle if values.get(key) == replaced.model_fields[key].default}
    kept = {key: value for key, value in values.items() if key not in idle}
    return {"has_reference": has_reference, **kept, "records": records}
