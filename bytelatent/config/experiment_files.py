"""Makes a YAML file, such as a run's config.yaml, an option of the experiment group."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bytelatent.config.schema import GROUPS
from bytelatent.core.errors import UserError


def register_experiment(file: str, given: Mapping[str, str], is_scaled: bool) -> str:
    """Returns the option's name. `given` holds the command line's other keys and groups."""
    path = Path(file)
    values: dict[Any, Any] = {"name": path.stem} | _read(path.expanduser())
    is_renamed = given.get("name", str(values["name"])).strip("'\"") != str(values["name"])
    if (is_renamed or is_scaled) and "${name}" not in str(values.get("dump_dir", "${name}")):
        values["dump_dir"] = str(Path(str(values["dump_dir"])).parent / "${name}")
    if "defaults" not in values:  # a whole config, whose section would hide a group's choice
        for group in [key for key, choice in given.items() if not choice.startswith("{")]:
            if group in GROUPS:
                values.pop(group, None)
    if ("launcher" in given or is_scaled) and isinstance(values.get("launcher"), dict):
        values["launcher"].pop("name", None)
    name = re.sub(r"[^A-Za-z0-9]", "_", path.name)
    ConfigStore.instance().store(name, values, "experiment", "_global_")
    return name


def _read(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:  # as bytes, YAML tells the encoding itself
            values = OmegaConf.to_container(OmegaConf.load(file))
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read the experiment file {path}: {error}") from None
    if not isinstance(values, dict) or not values:
        raise UserError(f"{path} holds no settings. Write it as `key: value` lines.")
    if not isinstance(values.get("defaults", []), list):
        raise UserError(f"{path}: defaults is a list, as in `defaults: [debug, _self_]`.")
    return values
