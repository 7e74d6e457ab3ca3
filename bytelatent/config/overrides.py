"""Checks a command line against the schema, and rewrites it so that Hydra does what it means."""

import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from bytelatent.config.experiment_files import (
    check_config_folder,
    register_experiment,
    register_primary,
)
from bytelatent.config.file_names import as_dotted_entry, restored_text, with_names_disguised
from bytelatent.config.keys import all_keys, free_mapping_of, holds_text, takes_a_list, unknown_key
from bytelatent.config.schema import GROUPS, RunConfig
from bytelatent.core.errors import UserError
from bytelatent.core.schema import Section

# Each is merged over what comes before it, in whichever order the user names them.
# The first is the file that --config-name names.
LAYERS = ("primary", "experiment", "scale")
_MIXES = ("data.sources", "data.sources_after")


def parse(argument: str) -> Override:
    try:
        return OverridesParser.create().parse_override(argument)
    except HydraException:
        key, equals, value = restored_text(argument).partition("=")
        advice = f"""quote the value: "{key}='{value}'\"""" if equals else "write it as key=value"
        if value.startswith(("{", "[")):
            advice = """put it in quotes within the brackets, as in ["a, b"] or {key:"a, b"}"""
        raise UserError(
            f"Cannot parse the override {key}{equals}{value}. If it is text, {advice}."
        ) from None
    except RecursionError:
        raise UserError(f"The override {argument[:60]}... is nested too deeply.") from None


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def keeping_text(schema: type[Section], argument: str) -> str:
    """Quotes a name or a path that Hydra would refuse, or would read as a number or a list."""
    key, equals, value = argument.partition("=")
    if key.lstrip("+") == "data.split" and re.fullmatch(r"[\d., ]+", value):
        return f"{key}=[{value}]"  # Megatron's spelling, which Hydra would take for a sweep
    if key.lstrip("+") == "data" and value.startswith("{"):
        return f"{key}={with_names_disguised(value)}"
    if equals and (mix := _mix_of(schema, key.lstrip("+"))):
        entry = key.lstrip("+").removeprefix(mix).removeprefix(".")
        if not entry or value.startswith("{"):
            return f"{key}={with_names_disguised(value)}"
        return f"{key.removesuffix(entry)}{as_dotted_entry(entry)}={value}"
    if not equals or not holds_text(schema, key.lstrip("+")):
        return argument
    with suppress(UserError):
        override = parse(argument)
        if override.is_sweep_override() or isinstance(override.value(), str | None):
            return argument
    if value.startswith("[") and takes_a_list(schema, key.lstrip("+")):
        return argument
    return f"{key}={quoted(value)}"


def _mix_of(schema: type[Section], key: str) -> str | None:
    """The mapping from files' names to their weights that `key` is, or lies in."""
    mapping = free_mapping_of(schema, key)
    return mapping if mapping in _MIXES else None


def given_values(arguments: Sequence[str]) -> dict[str, str]:
    """Key or group -> the text after its equals sign."""
    return dict(argument.lstrip("+~").partition("=")[::2] for argument in arguments)


def text_given(given: Mapping[str, str], key: str) -> str | None:
    """The value of a name or a path, without its quotes."""
    value = parse(f"key={given[key]}").value() if given.get(key) else None
    return None if value is None else str(value)


def keys_given(section: str, given: Mapping[str, str]) -> set[str]:
    """The keys directly in `section` that the command line sets."""
    inside = (key.removeprefix(f"{section}.") for key in given if key.startswith(f"{section}."))
    keys = {key.partition(".")[0] for key in inside}
    if given.get(section, "").startswith("{"):
        mapping: Any = parse(f"key={given[section]}").value()
        keys |= set(mapping)
    return keys


def is_for_hydra(argument: str) -> bool:
    return re.match(r"[+~]*hydra[./]", argument) is not None


def rewrite(
    arguments: Sequence[str],
    experiment: str | Callable[[Mapping[str, str]], str] | None = "quickstart",
) -> list[str]:
    """`experiment` counts where they name none. A function chooses it from the other keys."""
    layers: dict[str, str] = {}
    others: list[str] = []
    folders: list[str] = []
    for argument in arguments:
        key, _, value = argument.lstrip("+").partition("=")
        if key in (*LAYERS, *GROUPS) and not value.startswith("{") and not _is_a_name(value):
            raise UserError(f"{argument}: {key} takes the name of a file in conf/{key}/.")
        if key in LAYERS:
            layers[key] = value
        elif key == "hydra.searchpath":
            folders += map(str, _as_list(parse(argument).value()))
        elif is_for_hydra(argument):
            others.append(argument)
        elif key in GROUPS and not value.startswith("{"):
            others.append(f"{key}={value}")
        elif layer := difflib.get_close_matches(key, LAYERS[1:], cutoff=0.75):
            raise UserError(f"There is no key {key}. Did you mean +{layer[0]}?")
        else:
            others += rewrite_value(RunConfig, keeping_text(RunConfig, argument))

    given, is_scaled = given_values(others), "scale" in layers
    if "primary" in layers:
        layers["primary"], own_folders = register_primary(layers["primary"], given, is_scaled)
        folders += own_folders
    elif "experiment" not in layers and experiment:
        layers["experiment"] = experiment if isinstance(experiment, str) else experiment(given)
    if (file := layers.get("experiment", "")).lower().endswith((".yaml", ".yml")):
        layers["experiment"] = register_experiment(file, given, is_scaled)
    for folder in folders:
        check_config_folder(Path(folder.removeprefix("file://")))
    if folders:
        others.append(f"hydra.searchpath=[{','.join(map(quoted, dict.fromkeys(folders)))}]")
    return [f"+{key}={layers[key]}" for key in LAYERS if key in layers] + others


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _is_a_name(value: str) -> bool:
    with suppress(UserError):
        override = parse(f"key={value}")
        return bool(value) and (override.is_sweep_override() or isinstance(override.value(), str))
    return True  # a file's path may be anything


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
        return [f"++{key}=null", f"++{key}={value}"]
    is_nested = mapping is not None and mapping.endswith("options")
    if mapping and not is_nested and "." in (entry := key.removeprefix(f"{mapping}.")):
        return [f"+{mapping}={{{entry}:{value}}}"]  # the dot would start a level
    if (key, value) == ("data.tokenizer.name", "bytes"):
        return ["++data.tokenizer.path=null", f"++{key}={value}"]  # it has no use for a file
    return [f"++{key}={value}"]
