"""Makes a YAML file, such as a run's config.yaml, an option of the experiment group."""

import re
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bytelatent.config.schema import GROUPS
from bytelatent.core.errors import UserError
from bytelatent.system.ownership import is_our_environment
from bytelatent.system.run_folder import RunFolder
from bytelatent.system.yaml_limits import MOST_BYTES, check_interpolations, check_yaml


def register_experiment(file: str, given: Mapping[str, str], is_scaled: bool) -> str:
    """Returns the option's name. `given` holds the command line's other keys and groups."""
    path = Path(file)
    values: dict[Any, Any] = {"name": path.stem} | _read(path.expanduser())
    if not given.keys() & {"name", "dump_dir"} and not is_scaled:
        values |= _folder_of_a_moved_run(path.expanduser(), values)
    is_renamed = given.get("name", str(values["name"])).strip("'\"") != str(values["name"])
    if (is_renamed or is_scaled) and "${name}" not in str(values.get("dump_dir", "${name}")):
        values["dump_dir"] = str(Path(str(values["dump_dir"])).parent / "${name}")
    if "defaults" not in values:  # a whole config, whose section would hide a group's choice
        for group in [key for key, choice in given.items() if not choice.startswith("{")]:
            if group in GROUPS:
                values.pop(group, None)
    if ("launcher" in given or is_scaled) and isinstance(values.get("launcher"), dict):
        values["launcher"].pop("name", None)
    check_interpolations(values, path)
    name = re.sub(r"[^A-Za-z0-9]", "_", path.name)
    ConfigStore.instance().store(name, values, "experiment", "_global_")
    return name


def _folder_of_a_moved_run(file: Path, values: Mapping[Any, Any]) -> dict[str, str]:
    """A run's config.yaml stands for the folder in which it lies, wherever that once was."""
    folder = RunFolder(file.parent)
    if file != folder.config or not is_our_environment(folder.environment):
        return {}
    if Path(str(values.get("dump_dir"))).expanduser().resolve() == folder.path.resolve():
        return {}
    return {"dump_dir": escaped(str(folder.path))}


def check_config_folder(folder: Path) -> None:
    """Hydra reads the files of --config-dir itself, so their limits are checked beforehand."""
    groups = (folder / group for group in (*GROUPS, "experiment", "scale"))
    for file in chain(folder.glob("*.yaml"), *(group.rglob("*.yaml") for group in groups)):
        if file.is_file():
            check_yaml(file.read_bytes(), file)


def _read(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:  # as bytes, YAML tells the encoding itself
            check_yaml(file.read(MOST_BYTES + 1), path)
            file.seek(0)
            values = OmegaConf.to_container(OmegaConf.load(file))
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read the experiment file {path}: {error}") from None
    if not isinstance(values, dict) or not values:
        raise UserError(f"{path} holds no settings. Write it as `key: value` lines.")
    if not isinstance(values.get("defaults", []), list):
        raise UserError(f"{path}: defaults is a list, as in `defaults: [debug, _self_]`.")
    return values


def escaped(value: Any) -> Any:
    """Users' text must not turn into an interpolation."""
    if isinstance(value, dict):
        return {key: escaped(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(escaped, value))
    if isinstance(value, int | float | None):
        return value
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))
