"""Checks a command line against the schema, and rewrites it so that Hydra does what it means."""

import difflib
import hashlib
from collections.abc import Sequence
from pathlib import Path

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bytelatent.config.keys import all_keys, free_mapping_of, unknown_key
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.core.schema import Section

GROUPS = ("model", "data", "optim", "distributed", "eval", "objective")
# Each is merged over what comes before it, in whichever order the user names them.
LAYERS = ("experiment", "scale")


def parse(argument: str) -> Override:
    try:
        return OverridesParser.create().parse_override(argument)
    except HydraException:
        key, equals, value = argument.partition("=")
        advice = f"""quote the value: "{key}='{value}'\"""" if equals else "write it as key=value"
        raise UserError(f"Cannot parse the override {argument}. If it is text, {advice}.") from None


def rewrite(arguments: Sequence[str]) -> list[str]:
    layers = {"experiment": "quickstart"}
    others = []
    for argument in arguments:
        key, _, value = argument.lstrip("+").partition("=")
        if key in LAYERS:
            is_file = key == "experiment" and value.lower().endswith((".yaml", ".yml"))
            layers[key] = _register_experiment(Path(value)) if is_file else value
        elif key == "hydra.searchpath":
            others.append(argument)
        elif key in GROUPS and not value.startswith("{"):
            others.append(f"{key}={value}")
        elif layer := difflib.get_close_matches(key, LAYERS, cutoff=0.75):
            raise UserError(f"There is no key {key}. Did you mean +{layer[0]}?")
        else:
            others += rewrite_value(RunConfig, argument)
    return [f"+{key}={layers[key]}" for key in LAYERS if key in layers] + others


def rewrite_value(schema: type[Section], argument: str) -> list[str]:
    """The schema decides which keys exist, so + and ++ are neither needed nor a way past it."""
    override = parse(argument)
    if override.is_sweep_override():
        raise UserError(
            f"{argument} has several values. To sweep them add --multirun; for a list write "
            """[a,b]; and to keep a comma as text, quote it: "key='a,b'"."""
        )
    key, value = override.key_or_group, argument.partition("=")[2]
    mapping = free_mapping_of(schema, key)
    if key not in all_keys(schema) and not mapping:
        raise UserError(unknown_key(schema, key))
    if override.is_delete():
        return [argument]
    if key == mapping:  # Hydra would merge it into the experiment's
        return [f"~{key}", f"++{key}={value}"]
    if mapping and "." in (entry := key.removeprefix(f"{mapping}.")):
        return [f"+{mapping}={{{entry}:{value}}}"]  # the dot would start a level
    if (key, value) == (
        "data.tokenizer.name",
        "bytes",
    ):  # which has no use for the experiment's file
        return ["++data.tokenizer.path=null", f"++{key}={value}"]
    return [f"++{key}={value}"]


def _register_experiment(path: Path) -> str:
    """Makes a file, such as a run's config.yaml, an option of the experiment group."""
    try:
        with path.expanduser().open("rb") as file:  # as bytes, YAML tells the encoding itself
            values = OmegaConf.to_container(OmegaConf.load(file))
        if not isinstance(values, dict) or not values:
            raise UserError(f"{path} holds no settings. Write it as `key: value` lines.")
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read the experiment file {path}: {error}") from None
    name = f"file-{hashlib.sha256(repr(values).encode()).hexdigest()[:12]}"
    ConfigStore.instance().store(name, {"name": path.stem} | values, "experiment", "_global_")
    return name
