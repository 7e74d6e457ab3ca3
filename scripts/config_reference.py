"""Writes docs/reference.md from the schema: python -m scripts.config_reference"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from bytelatent.config import commands
from bytelatent.config.keys import sections_in
from bytelatent.config.schema import RunConfig
from bytelatent.convert.conversion import ConvertCommand
from bytelatent.core.schema import Section
from bytelatent.models.mixers.config import MIXER_OPTIONS
from bytelatent.planning.config import PlanConfig

PAGE = Path(__file__).parents[1] / "docs/reference.md"
_OPENING = """# Config reference

Every key, with the schema's default. An experiment changes those: `--cfg` shows the result. Where a
section has variants, a key's meaning begins with the ones that have it.
`python -m scripts.config_reference` writes this page.
"""
# Each with the sections that it shares with apps.train.
_COMMANDS: dict[str, tuple[type[Section], tuple[str, ...]]] = {
    "eval": (commands.EvalCommand, ("eval", "data")),
    "generate": (commands.GenerateCommand, ("data",)),
    "export": (commands.ExportCommand, ("data",)),
    "plan": (PlanConfig, ()),
    "prepare": (commands.PrepareCommand, ("launcher",)),
    "convert": (ConvertCommand, ()),
    "data": (commands.DataCommand, ()),
    "report": (commands.ReportCommand, ()),
}


def _choices(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return list(map(str, get_args(kind)))
    return [choice for inner in get_args(kind) for choice in _choices(inner)]


def _walk(schema: type[Section], prefix: str, variant: str) -> Iterator[tuple[str, FieldInfo, str]]:
    """Each key, with the variant of a tagged union that it lies in."""
    for name, field in schema.model_fields.items():
        yield (key := prefix + (field.alias or name)), field, variant
        for section in (members := list(sections_in(field.annotation))):
            tags = (_choices(each.annotation) for each in section.model_fields.values())
            tag = next((each[0] for each in tags if len(each) == 1), "your own")
            own = tag if members[1:] else variant
            yield from _walk(section, f"{key}.", own)


def _rows(schema: type[Section]) -> Iterator[tuple[str, str]]:
    """Each key, and a line of the table for each of its meanings."""
    meanings: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for key, field, variant in _walk(schema, "", ""):
        if field.description:
            is_set = not (field.is_required() or isinstance(field.default, Section))
            default = f"`{json.dumps(field.default).replace(chr(34), '')}`" if is_set else ""
            choices = _choices(field.annotation)
            listed = f" Choices: {', '.join(choices)}." if len(choices) > 1 else ""
            meanings[key][default, field.description + listed].append(variant)
    for key, each in meanings.items():
        for (default, text), variants in each.items():
            is_a_tag = key.endswith((".name", ".rope_type"))
            which = f"*{', '.join(variants)}:* " if any(variants) and not is_a_tag else ""
            text = (
                re.sub(r"^(RL|Preferences|Your own|[a-z_3]+)(, \w+)*: ", "", text)
                if which
                else text
            )
            text = " ".join(text.split()).replace("|", "\\|").replace("<", "&lt;")
            yield key, f"| `{key}` | {default} | {which}{text.replace('*', '&ast;')} |"


def page() -> str:
    tables: dict[str, list[str]] = defaultdict(list)
    for key, line in _rows(RunConfig):
        tables[key.partition(".")[0] if "." in key else "The run"].append(line)
    for name, options in MIXER_OPTIONS.items():
        lines = (line.replace("`", f"`{name}.", 1) for _, line in _rows(options))
        tables["Options of the mixers"] += lines
    for name, (schema, shared) in _COMMANDS.items():
        own = [line for key, line in _rows(schema) if key.partition(".")[0] not in shared]
        tables[f"apps.{name}"] = own
    head = ["| Key | Default | Meaning |", "| --- | --- | --- |"]
    return _OPENING + "".join("\n".join([f"\n## {k}\n", *head, *v, ""]) for k, v in tables.items())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
