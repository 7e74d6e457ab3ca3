"""Hydra composes; the schema validates."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bytelatent.config.experiment_files import escaped
from bytelatent.config.file_names import with_names_restored
from bytelatent.config.keys import defaults, validate
from bytelatent.config.overrides import given_values, rewrite
from bytelatent.config.own_objective import Replaced
from bytelatent.config.plugins import check_registered
from bytelatent.config.resolve import resolve
from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import OBJECTIVES
from bytelatent.core.errors import UserError, did_you_mean
from bytelatent.system.host import HYDRA_VERSION, conf_dir
from bytelatent.system.yaml_limits import check_interpolations


def load_config(overrides: Sequence[str] = ()) -> RunConfig:
    """The config that `python -m apps.train` would run with the same arguments."""
    if isinstance(overrides, str):
        raise UserError(f"load_config takes a list of overrides, as in {overrides.split()}.")
    return load_run(overrides)


def load_run(overrides: Sequence[str], subfolder: str | None = None) -> RunConfig:
    """Composes, resolves and validates."""
    arguments = rewrite(overrides)
    values = compose(arguments)
    if subfolder and isinstance(values.get("dump_dir"), str):
        values["dump_dir"] = str(Path(values["dump_dir"], subfolder))
    find_replaced = partial(_replaced_objective, arguments)
    config = validate(RunConfig, resolve(values, given_values(arguments), find_replaced))
    check_registered(config)
    return config


def _replaced_objective(arguments: Sequence[str]) -> Replaced:
    """The one that the run would have without the command line's keys of `objective`."""
    others = [each for each in arguments if not re.match(r"\++objective[.=]", each)]
    with _hydra():
        composed = hydra.compose("config", others, return_hydra_config=True)
        name = str(composed.objective.name)
    if OBJECTIVES.is_built_in(name):
        return Replaced(name, by_command_line=True)
    # The experiment itself names the user's, in the place of its choice for the group.
    return Replaced(str(composed.hydra.runtime.choices["objective"]), by_command_line=False)


def compose(arguments: Sequence[str]) -> dict[str, Any]:
    """The values that rewritten arguments give, not yet validated."""
    with _hydra():
        composed = hydra.compose("config", list(arguments))
        raw: Any = OmegaConf.to_container(composed)
        check_interpolations(raw, "The config")
        given = given_values(arguments)
        if "scale" in given and "name" not in given:  # keep out of the real run's folder
            composed.name = f"{raw['name']}_{given['scale']}"
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        return with_names_restored(values)


@contextmanager
def _hydra() -> Iterator[None]:
    base = defaults(RunConfig)
    del base["data"]["add_bos"]  # where nothing sets it, init_from may
    base["objective"] = {"name": base["objective"]["name"]}  # The others lack this one's keys.
    ConfigStore.instance().store("bytelatent_defaults", base)
    # The caller may be a Hydra app itself.
    callers, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        with (
            config_errors(),
            hydra.initialize_config_dir(str(conf_dir()), version_base=HYDRA_VERSION),
        ):
            yield
    finally:
        GlobalHydra.instance().hydra = callers


@contextmanager
def config_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        options = sorted(error.options or [])
        if not options:
            raise UserError(str(error).partition("\n")[0]) from None
        raise UserError(
            f"There is no {group} {name}.{did_you_mean(name, options)} "
            f"The choices are: {', '.join(options)}."
        ) from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        causes = (str(each).strip() for each in (error, error.__cause__) if each is not None)
        raise UserError("\n".join(dict.fromkeys(causes))) from None


def to_yaml(config: RunConfig) -> str:
    """Loads as an experiment file to the same config."""
    return OmegaConf.to_yaml(escaped(config.model_dump()))
