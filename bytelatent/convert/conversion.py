"""The job of apps.convert: read a recipe, account for its keys, and write the experiment."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from bytelatent.config.commands import load_command
from bytelatent.config.file_names import with_names_restored
from bytelatent.config.keys import free_mapping_of
from bytelatent.config.overrides import given_values, keeping_text, parse, rewrite_value
from bytelatent.config.schema import GROUPS, Name, RunConfig
from bytelatent.convert import azureml, experiment, lingua
from bytelatent.convert.automodel import recipe as automodel
from bytelatent.convert.megatron import command as megatron
from bytelatent.convert.megatron import fsdp2
from bytelatent.convert.tables import Status
from bytelatent.convert.translation import Request, Translation
from bytelatent.core.errors import UserError, did_you_mean
from bytelatent.core.schema import Section
from bytelatent.system.display import printable
from bytelatent.system.files import write_file
from bytelatent.system.yaml_limits import check_yaml

# A recipe with any of these top-level keys -> its reader. The first counts.
_READERS = {
    ("command", "$schema"): azureml.translate,
    ("step_scheduler", "recipe", "dataset", "optimizer"): automodel.translate,
    ("training", "parallel"): fsdp2.translate,
    ("data", "optim", "steps", "model"): lingua.translate,
}
_WIDEST_VALUE = 60


class ConvertCommand(Section):
    out: Name
    """The experiment file to write. It ends in .yaml."""
    overwrite: bool = False
    """Replace that file if it exists."""
    ignore: list[str] = []  # noqa: RUF012
    """Keys or flags to take as absent, as in [random-ltd]. This can change what is learned."""
    variables: dict[str, str | bool] = {}  # noqa: RUF012
    """Values of a script's variables and arguments, as in {NNODES:2,1:data}. They win over it."""


class Refusal(UserError):
    """A recipe has keys that no run here would honour."""

    def __init__(self, reasons: Mapping[str, str], lacking: Sequence[str]) -> None:
        self.reasons, self.lacking = reasons, lacking
        lines = "".join(f"\n  {key}: {text}" for key, text in reasons.items())
        super().__init__(
            f"Nothing was written, since the run would not be the recipe's:{printable(lines)}\n"
            "To convert it as if a key were absent, add ignore=[KEY]."
        )


def convert(recipe: str, arguments: Sequence[str]) -> None:
    """Prints the account of every key, whether or not the file can be written."""
    own = [each for each in arguments if re.split("[.=]", each)[0] in ConvertCommand.model_fields]
    # Hydra takes no number as a key, so $1 goes through it as _1.
    command = load_command(ConvertCommand, [re.sub(r"(?<=[{,])(\d+):", r"_\1:", a) for a in own])
    out = Path(command.out).expanduser()
    if out.suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"out={out} must end in .yaml, or +experiment would not take it as a file.")
    _check_is_free(out, command.overwrite)
    variables = {
        re.sub(r"^_(?=\d+$)", "", name): str(value).lower() if isinstance(value, bool) else value
        for name, value in command.variables.items()
    }
    overrides = _overrides([each for each in arguments if each not in own])
    t = translate(recipe, Request(overrides, command.ignore, variables))
    for name in (each.lstrip("-") for each in command.ignore):
        if name not in t.known:
            hint = did_you_mean(name, sorted(t.known))
            raise UserError(f"ignore= names {name}, which the recipe does not have.{hint}")
    print(printable(account(t)))
    refused = {
        k: text for k, (status, text) in t.findings().items() if status is Status.UNSUPPORTED
    }
    if refused:
        raise Refusal(refused, t.lacking)
    try:
        notes = t.notes + experiment.check(t)
    except UserError as error:
        raise UserError(
            f"Nothing was written, since the recipe gives no valid run:\n{error}\n"
            "Mend the recipe, or add the right value to this command as key=value."
        ) from None
    attached = experiment.attached_files(t, out)
    for path in attached.values():
        _check_is_free(path, command.overwrite)
    for key, path in attached.items():
        _write(path, t.attachments[key].text)
        print(f"Wrote {path}, which {key} names.")
    settings = experiment.settings_of(t, out)
    _write(out, experiment.to_text(settings, [f"Converted from {t.kind}.", *map(printable, notes)]))
    for note in notes:
        print(f"Note: {printable(note)}")
    print(f"Wrote it. Run: python -m apps.train {shlex.quote(f'+experiment={out}')}")


def _check_is_free(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists. Choose another out, or add overwrite=true.")


def _overrides(arguments: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for argument in arguments:
        ((key, text),) = given_values([argument]).items()
        if key in GROUPS and not text.startswith("{"):
            values[key] = text
        elif argument.startswith("~"):
            raise UserError(f"To unset a key, write {key}=null.")
        elif free_mapping_of(RunConfig, key) not in (None, key):  # an entry, which may have dots
            values[key] = parse(f"entry={text}").value()
        else:
            for override in map(parse, rewrite_value(RunConfig, keeping_text(RunConfig, argument))):
                values[override.key_or_group] = with_names_restored(override.value())
    return values


def translate(recipe: str, request: Request) -> Translation:
    """`recipe` is a file, or else a command line."""
    if re.search(r"(^|\s)--\w", recipe):
        return megatron.translate(recipe, request)
    try:
        content = Path(recipe).expanduser().read_bytes()
        text = content.decode(json.detect_encoding(content), errors="replace")
    except OSError as error:
        raise UserError(f"Cannot read the recipe {recipe}: {error.strerror}.") from None
    request = replace(request, path=Path(recipe).expanduser())
    text = re.sub(r"\r\n?", "\n", text)
    is_yaml = Path(recipe).suffix.lower() in (".yaml", ".yml", ".json")
    check_yaml(text, recipe)
    try:
        values = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        if is_yaml:
            raise UserError(f"{recipe} is not valid YAML: {error}") from None
        values = None
    for keys, reader in _READERS.items():
        if isinstance(values, dict) and values.keys() & keys:
            return reader(values, request)
    if is_yaml:
        raise UserError(
            f"{recipe} has the keys of neither Lingua, Automodel, MindSpeed nor an AzureML job."
        )
    return megatron.translate(text, request)


def account(t: Translation) -> str:
    def spelt(key: str) -> str:
        if key in t.overrides:
            return f"{key}={json.dumps(t.overrides[key], ensure_ascii=False)} (your override)"
        if key not in t.ours:
            return key
        value = json.dumps(t.ours[key], ensure_ascii=False, default=str)
        return f"{key}={value[:_WIDEST_VALUE]}{'...' * (len(value) > _WIDEST_VALUE)}"

    lines = [f"This is {t.kind}."]
    for status in Status:
        found = {key: text for key, (its, text) in t.findings().items() if its is status}
        lines += ["", f"{status.capitalize()} ({len(found)}):"]
        for key, text in found.items():
            targets = f"-> {', '.join(map(spelt, text.split()))}" if status is Status.MAPPED else ""
            lines.append(f"  {key:<36} {targets or text}")
    stated = experiment.differences(t)
    implied = [f"  {spelt(key)}" for key in dict.fromkeys(t.implied) if key in stated]
    if implied:
        lines += ["", "From what that trainer does unasked:", *implied]
    return "\n".join([*lines, ""])


def _write(out: Path, text: str) -> None:
    if "\N{REPLACEMENT CHARACTER}" in text:
        raise UserError("A value in the recipe is not UTF-8 text. Save the recipe as UTF-8.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_file(out, text)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}.") from None
