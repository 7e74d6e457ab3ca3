"""Completes the composed values with all that follows from them, before they are validated."""

from collections.abc import Callable, Mapping
from typing import Any

from bytelatent.config.branches import find_branch_point, with_anneal, with_branch_settings
from bytelatent.config.budgets import with_counted_tokens, with_one_length
from bytelatent.config.cases import apply_cases
from bytelatent.config.init_from import adopt_pretrained
from bytelatent.config.overrides import keys_given
from bytelatent.config.own_objective import Replaced, with_needs_of_own_objective
from bytelatent.config.plugins import load_run_plugins
from bytelatent.config.scaling import with_derived_values
from bytelatent.core.errors import UserError
from bytelatent.launchers.config import LAUNCHERS
from bytelatent.objectives.config import section_of

Values = dict[str, Any]


def resolve(
    values: Values,
    given: Mapping[str, str],
    find_replaced: Callable[[], Replaced],
    find_experiment: Callable[[], Values],
) -> Values:
    """`given` is the command line, whose keys no stage overrules.

    A section that is no mapping is passed on as it is, for validation to refuse.
    """
    _load_plugins(values)
    if isinstance(objective := values.get("objective"), dict):
        own_keys = keys_given("objective", given)
        values["objective"] = with_needs_of_own_objective(objective, own_keys, find_replaced)
    values = apply_cases(values, given)
    values = with_one_length(values, given)

    parent, branch_point = values.get("branch_from"), None
    if parent and (branch_point := find_branch_point(str(parent), str(values.get("dump_dir")))):
        values = with_branch_settings(values, given, branch_point)
    if values.get("init_from"):
        values = adopt_pretrained(values, given, find_experiment(), branch_point)

    # A budget may follow from the model, and the batch and the rates may follow from the budget.
    values = with_derived_values(values, only=("model.", "data.seq_len"))
    values = with_derived_values(with_counted_tokens(values))
    values = with_anneal(values, given, branch_point)
    if isinstance(values.get("launcher"), dict):
        values["launcher"] = _for_chosen_launcher(values["launcher"], given)
    return _with_the_objectives_parts(values, given)


def _load_plugins(values: Mapping[str, Any]) -> None:
    files = values.get("plugins")
    if not isinstance(files, list):
        raise UserError(f"plugins is a list of files, as in 'plugins=[{files}]'.")
    load_run_plugins([str(file) for file in files], str(values.get("dump_dir")))


def _with_the_objectives_parts(values: Values, given: Mapping[str, str]) -> Values:
    objective, model = values.get("objective"), values.get("model")
    if not (isinstance(objective, dict) and isinstance(model, dict)):
        return values
    needs = section_of(objective)
    if needs.network_section and not model.get(needs.network_section):
        model = model | {needs.network_section: {}}
        values = values | {"model": model}
    if "heads" in keys_given("model", given) or (
        model.get("heads") == "both" and not values.get("init_from")
    ):
        return values
    return values | {"model": model | {"heads": needs.heads}}


def _for_chosen_launcher(values: Values, given: Mapping[str, str]) -> Values:
    """An experiment's keys for one launcher must not keep it from running under another."""
    if (chosen := LAUNCHERS.get(str(values.get("name")))) is None:
        return values
    foreign = {key for kind in LAUNCHERS.values() for key in kind.model_fields}
    foreign -= chosen.model_fields.keys() - ({"nodes"} if values["name"] == "local" else set())
    if misplaced := sorted(foreign & keys_given("launcher", given) - {"nodes"}):
        owner = next(name for name, kind in LAUNCHERS.items() if misplaced[0] in kind.model_fields)
        raise UserError(f"launcher.{misplaced[0]} is for another launcher. Add launcher={owner}.")
    foreign -= keys_given("launcher", given)
    return {key: value for key, value in values.items() if key not in foreign}
