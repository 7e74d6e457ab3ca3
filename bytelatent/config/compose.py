"""Hydra composes; the schema validates."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from omegaconf import DictConfig, OmegaConf

from bytelatent.config.branches import register_parents_config
from bytelatent.config.budgets import position_of, with_steps_for_tokens
from bytelatent.config.experiment_files import escaped
from bytelatent.config.file_names import with_names_restored
from bytelatent.config.hydra_block import SweepJob, apply_hydra_block, job_variables
from bytelatent.config.hydra_session import compose_with_hydra_block, hydra_session
from bytelatent.config.keys import validate
from bytelatent.config.overrides import given_values, rewrite
from bytelatent.config.own_objective import Replaced
from bytelatent.config.plugins import check_registered
from bytelatent.config.resolve import resolve
from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import OBJECTIVES
from bytelatent.core.errors import UserError
from bytelatent.system.ranks import own_place
from bytelatent.system.yaml_limits import check_interpolations


def load_config(overrides: Sequence[str] = ()) -> RunConfig:
    """The config that `python -m apps.train` would run with the same arguments."""
    if isinstance(overrides, str):
        raise UserError(f"load_config takes a list of overrides, as in {overrides.split()}.")
    return load_run(overrides)


def load_run(overrides: Sequence[str], job: SweepJob | None = None) -> RunConfig:
    """Composes, resolves and validates."""
    arguments = rewrite_for_run(overrides, job)
    values = resolve(
        compose(arguments, overrides, job),
        given_values(arguments),
        partial(_replaced_objective, arguments),
        partial(_experiments_own_values, arguments),
    )
    config = validate(RunConfig, values)
    check_registered(config)
    ranks = place.ranks if (place := own_place()) else config.launcher.ranks
    return with_steps_for_tokens(config, ranks, position_of(config))


def rewrite_for_run(overrides: Sequence[str], job: SweepJob | None = None) -> list[str]:
    """Without an experiment, a branch has its parent's config, and any other run the quickstart."""
    subfolder = job.label if job else None
    return rewrite(
        overrides, lambda given: register_parents_config(given, subfolder) or "quickstart"
    )


def compose(
    arguments: Sequence[str], typed: Sequence[str] = (), job: SweepJob | None = None
) -> dict[str, Any]:
    """The values that rewritten arguments give, not yet validated."""
    with hydra_session():
        composed = compose_with_hydra_block(arguments)
        raw: Any = OmegaConf.to_container(composed)
        check_interpolations(raw, "The config")
        given = given_values(arguments)
        if "scale" in given and "name" not in given:  # keep out of the real run's folder
            composed.name = f"{raw['name']}_{given['scale']}"

        folder = apply_hydra_block(composed, typed, given, job)
        values = {str(key): _resolved(composed, key) for key in raw if key != "hydra"}
        if isinstance(values.get("dump_dir"), str) and values["dump_dir"]:
            values["dump_dir"] = folder
        if (variables := job_variables(composed.hydra)) and isinstance(values["launcher"], dict):
            values["launcher"]["env"] = variables | values["launcher"]["env"]
        if job:
            job.resolver_cache.update(OmegaConf.get_cache(composed))
        return with_names_restored(values)


def _resolved(composed: DictConfig, key: str) -> Any:
    if OmegaConf.is_config(value := composed[key]):
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    return value


def _replaced_objective(arguments: Sequence[str]) -> Replaced:
    """The one that the run would have without the command line's keys of `objective`."""
    others = [each for each in arguments if not re.match(r"\++objective[.=]", each)]
    with hydra_session():
        composed = compose_with_hydra_block(others)
        name = str(composed.objective.name)
    if OBJECTIVES.is_built_in(name):
        return Replaced(name, by_command_line=True)
    # The experiment itself names the user's, in the place of its choice for the group.
    return Replaced(str(composed.hydra.runtime.choices["objective"]), by_command_line=False)


def _experiments_own_values(arguments: Sequence[str]) -> dict[str, Any]:
    """Unresolved. Of `model`, it has neither the defaults nor the preset's keys."""
    files = [
        each for each in arguments if re.match(r"\+(experiment|primary)=|hydra.searchpath", each)
    ]
    with hydra_session(without_defaults_of="model"):
        values: Any = OmegaConf.to_container(compose_with_hydra_block([*files, "~model"]))
    return values


def to_yaml(config: RunConfig) -> str:
    """Loads as an experiment file to the same config."""
    return OmegaConf.to_yaml(escaped(config.model_dump()))
