"""Hydra composes; the schema validates."""

import re
from collections.abc import Iterator, Mapping, Sequence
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

from bytelatent.config.cases import apply_cases
from bytelatent.config.experiment_files import escaped
from bytelatent.config.file_names import with_names_restored
from bytelatent.config.init_from import adopt_pretrained
from bytelatent.config.keys import defaults, validate
from bytelatent.config.overrides import given_values, keys_given, rewrite
from bytelatent.config.own_objective import Replaced, with_needs_of_own_objective
from bytelatent.config.plugins import check_registered, load_run_plugins
from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import OBJECTIVES
from bytelatent.core.errors import UserError, did_you_mean
from bytelatent.launchers.config import LAUNCHERS
from bytelatent.objectives.config import SECTIONS
from bytelatent.system.host import HYDRA_VERSION, conf_dir
from bytelatent.system.yaml_limits import check_interpolations


def load_config(overrides: Sequence[str] = ()) -> RunConfig:
    """The config that `python -m apps.train` would run with the same arguments."""
    if isinstance(overrides, str):
        raise UserError(f"load_config takes a list of overrides, as in {overrides.split()}.")
    return load_run(overrides)


def load_run(overrides: Sequence[str], subfolder: str | None = None) -> RunConfig:
    arguments = rewrite(overrides)
    values = compose(arguments)
    if subfolder and isinstance(values.get("dump_dir"), str):
        values["dump_dir"] = str(Path(values["dump_dir"], subfolder))
    given = given_values(arguments)
    _load_plugins(values)
    if isinstance(objective := values.get("objective"), dict):
        replaced = partial(_replaced_objective, arguments)
        own_keys = keys_given("objective", given)
        values["objective"] = with_needs_of_own_objective(objective, own_keys, replaced)
    values = apply_cases(values, given)
    if "steps" in given:
        if "epochs" in given and values["epochs"] is not None:
            raise UserError("epochs decides the number of steps. Give one of the two.")
        values["epochs"] = None
    if values.get("init_from"):
        values = adopt_pretrained(values, given)
    if isinstance(values.get("launcher"), dict):
        values["launcher"] = _for_chosen_launcher(values["launcher"], given)
    config = validate(RunConfig, _with_the_objectives_parts(values, given))
    check_registered(config)
    return config


def _load_plugins(values: Mapping[str, Any]) -> None:
    files = values.get("plugins")
    if not isinstance(files, list):
        raise UserError(f"plugins is a list of files, as in 'plugins=[{files}]'.")
    load_run_plugins([str(file) for file in files], str(values.get("dump_dir")))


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


def _with_the_objectives_parts(values: dict[str, Any], given: Mapping[str, str]) -> dict[str, Any]:
    objective, model = values.get("objective"), values.get("model")
    if not (isinstance(objective, dict) and isinstance(model, dict)):
        return values  # which validation refuses
    if objective.get("name") == "block_diffusion" and not model.get("diffusion"):
        values = values | {"model": (model := model | {"diffusion": {}})}
    heads = getattr(SECTIONS.get(str(objective.get("name"))), "heads", "vocabulary")
    if "heads" in keys_given("model", given) or (
        model.get("heads") == "both" and not values.get("init_from")
    ):
        return values
    return values | {"model": model | {"heads": heads}}


def _for_chosen_launcher(values: dict[str, Any], given: Mapping[str, str]) -> dict[str, Any]:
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
