"""Finds the training command in a script, and translates its flags."""

import re
from typing import Any

from bytelatent.convert.megatron import experts, hybrids, model, training, tuning
from bytelatent.convert.megatron.flags import LAUNCH_TABLE, TABLE
from bytelatent.convert.shell import Script, is_unknown
from bytelatent.convert.tables import Status
from bytelatent.convert.translation import Request, Translation, Values
from bytelatent.core.errors import UserError

_SIGNS = re.compile(r"--(num-layers|hidden-size|seq-length|micro-batch-size)\b")
_OTHER_JOBS = re.compile(r"inference|evaluation|convert|preprocess|bert|t5|vlm|vision|retro")
# These take one value. After any other idle flag, an unknown word may be more flags.
_NAMING = re.compile(r"(dir|path|name|project|config|save|rank|workers|type|stage|backend)$")


def translate(text: str, request: Request, job: Translation | None = None) -> Translation:
    script = Script(text, request.variables)
    words = _training_command(script)
    start = next((n + 1 for n, word in enumerate(words) if word.endswith(".py")), 0)
    if start and _OTHER_JOBS.search(program := words[start - 1].rpartition("/")[2]):
        raise UserError(f"{program} does not train a decoder, so there is no run to convert.")
    flags, strays = _flags(words[start:])
    t = Translation("a Megatron or MindSpeed command", TABLE, flags, request)
    for word in strays:
        t.refuse(
            "Only running the script would tell which flags this holds. "
            "Give variables={NAME:value}, or take it out.",
            word,
        )
    t.enclose_in(_launch(words[: max(0, start - 1)], request))
    if job:
        t.enclose_in(job)
    if t.size("launcher.nodes") > 1:
        t.ours.setdefault("launcher.name", "slurm")
    if any(command[0] in ("source", ".") for command in script.commands):
        t.notes.append("Files that the script sources are not read.")
    if "deepspeed-config" in flags:
        t.notes.append("DeepSpeed's file is not read. Check that it sets no optimizer or schedule.")
    for part in (model, hybrids, experts, training, tuning):
        part.translate(t)
    return t


def _training_command(script: Script) -> list[str]:
    found = {tuple(words) for words in script.commands if _SIGNS.search(" ".join(words))}
    if len(found) > 1:
        raise UserError(f"The script has {len(found)} training commands. Keep one of them.")
    if not found:
        unknown = [word for words in script.commands for word in words if is_unknown(word)]
        hint = f" Only running it would tell {unknown[-1]}." if unknown else ""
        raise UserError(
            "This is no YAML recipe, and has no command with Megatron's flags, such as "
            f"--num-layers.{hint}"
        )
    # A flag at the start of a command shows that the line before it ended too early.
    for words in script.commands:
        if words[0].startswith("--") and len(script.commands) > 1:
            raise UserError(f"A command starts with {words[0]}. End the line before it with \\.")
    return list(found.pop())


def _grouped(words: list[str]) -> list[tuple[str, list[str]]]:
    """Each flag with the words after it. What comes before the first has the name ''."""
    groups: list[tuple[str, list[str]]] = [("", [])]
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            groups.append((name.replace("_", "-"), [value] if equals else []))
        else:
            groups[-1][1].append(word)
    return groups


def _flags(words: list[str]) -> tuple[Values, list[str]]:
    """As argparse reads them, where the last one wins; and unknown words that may be flags."""
    flags: dict[str, Any] = {}
    strays: list[str] = []
    for name, values in _grouped(words):
        longer = [each for each in TABLE.rules if each.startswith(name)]
        name = longer[0] if len(longer) == 1 else name
        rule = TABLE.rule_of(name)
        if not name or (rule and rule.status is Status.IDLE):
            strays += filter(is_unknown, values[bool(_NAMING.search(name)) :])
        elif len(values) > 1 and not is_unknown(values[0]) and name != "data-path":
            strays += filter(is_unknown, values)
            values = [value for value in values if not is_unknown(value)]
        if name:
            flags[name] = values if len(values) > 1 else values[0] if values else True
    return flags, strays


def _launch(words: list[str], request: Request) -> Translation:
    flags = {name: values[0] if values else True for name, values in _grouped(words)[1:]}
    sizes = {name: str(flags[name]) for name in LAUNCH_TABLE.copied if name in flags}
    # The size of the job decides nothing that is learned, so it may stay open.
    open_sizes = [name for name, value in sizes.items() if not value.isdecimal()]
    t = Translation("a launcher", LAUNCH_TABLE, flags | dict.fromkeys(open_sizes), request)
    for name in open_sizes:
        t.skip(f"Only running the script would tell {sizes[name]}.", name)
        if (ours := LAUNCH_TABLE.copied[name]) not in request.overrides:
            t.notes.append(f"Set {ours}: only running the script would tell --{name}.")
    return t
