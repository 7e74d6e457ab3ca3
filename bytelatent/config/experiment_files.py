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

# Entries of a primary config's defaults list that conf/config.yaml stands for already.
_OURS = ("config", "/config", "bytelatent_defaults", {"experiment": None}, {"scale": None})


def register_experiment(file: str, given: Mapping[str, str], is_scaled: bool) -> str:
    """Returns the option's name. `given` holds the command line's other keys and groups."""
    return _register("experiment", Path(file), _values_of(Path(file), given, is_scaled))


def register_primary(file: str, given: Mapping[str, str], is_scaled: bool) -> tuple[str, list[str]]:
    """For the file of --config-name. Returns its option's name, and the folders to search too.

    Our own conf/config.yaml stays Hydra's primary config, so the file's choices become overrides
    of that one's.
    """
    path = Path(file).expanduser().absolute()
    values = _values_of(path, given, is_scaled)
    folders = [f"file://{path.parent}"]
    if isinstance(values.get("hydra"), dict):
        folders += values["hydra"].pop("searchpath", [])
    if "defaults" in values:
        entries = [_as_absolute(each, path) for each in values["defaults"] if each not in _OURS]
        # Hydra wants the overrides last.
        values["defaults"] = sorted(entries, key=lambda each: "override " in str(each))
    return _register("primary", path, values), folders


def _as_absolute(entry: Any, file: Path) -> Any:
    """An entry of a defaults list, as it reads the same from within any group."""
    if isinstance(entry, str):
        if entry == "_self_" or entry.startswith("/"):
            return entry
        is_in_a_group = file.parent.name == "experiment"
        return f"/experiment/{entry}" if is_in_a_group else f"/{entry}"
    if not (isinstance(entry, dict) and len(entry) == 1):
        return entry  # which Hydra refuses
    [(key, choice)] = entry.items()
    *keywords, group = str(key).split()
    group = group.removeprefix("/")
    if group in ("experiment", "scale"):  # The command line may add another on top.
        return f"/{group}/{choice}"
    return {" ".join([*(["override"] if group in GROUPS else keywords), f"/{group}"]): choice}


def _register(group: str, path: Path, values: dict[Any, Any]) -> str:
    check_interpolations(values, path)
    name = re.sub(r"[^A-Za-z0-9]", "_", path.name)
    ConfigStore.instance().store(name, values, group, "_global_")
    return name


def _values_of(path: Path, given: Mapping[str, str], is_scaled: bool) -> dict[Any, Any]:
    values: dict[Any, Any] = {"name": path.stem} | _read(path.expanduser())
    if not given.keys() & {"name", "dump_dir"} and not is_scaled:
        values |= _folder_of_a_moved_run(path.expanduser(), values)
    is_renamed = given.get("name", str(values["name"])).strip("'\"") != str(values["name"])
    if (is_renamed or is_scaled) and "${name}" not in str(values.get("dump_dir", "${name}")):
        values["dump_dir"] = str(Path(str(values["dump_dir"])).parent / "${name}")
    return making_room_for(given, values, is_scaled)


def making_room_for(
    given: Mapping[str, str], values: dict[Any, Any], is_scaled: bool = False
) -> dict[Any, Any]:
    """Without the settings that would hide the command line's choice of a group."""
    if "defaults" not in values:  # It is a whole config.
        chosen = {key for key in GROUPS if not given.get(key, "{").startswith("{")}
        values = {key: value for key, value in values.items() if key not in chosen}
    if ("launcher" in given or is_scaled) and isinstance(values.get("launcher"), dict):
        values = values | {"launcher": {k: v for k, v in values["launcher"].items() if k != "name"}}
    return values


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
