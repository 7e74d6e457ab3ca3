"""Finds the training command in a script, and translates its flags."""

import re
from collections.abc import Sequence
from typing import Any

from bytelatent.convert.megatron import (
    data,
    deepspeed,
    experts,
    fsdp2,
    hybrids,
    launch,
    layout,
    model,
    open_values,
    schedule,
    training,
    tuning,
)
from bytelatent.convert.megatron.flags import TABLE
from bytelatent.convert.megatron.unsupported_flags import LACKING
from bytelatent.convert.shell import Script
from bytelatent.convert.shell_values import UNKNOWN, is_unknown
from bytelatent.convert.tables import Status
from bytelatent.convert.translation import Request, Translation, Values
from bytelatent.core.errors import UserError

_SIGNS = re.compile(r"--(num-layers|hidden-size|seq-length|micro-batch-size)\b")
_OTHER_JOBS = re.compile(
    r"inference|eval|generat|server|convert|preprocess|analyze|bert|t5|vlm|vision|retro|_ict\b"
)
# These take one value. After any other idle flag, an unknown word may be more flags.
_NAMING = re.compile(
    r"(dir|path|paths|file|name|project|entity|config|save|rank|workers|type|stage|backend|size"
    r"|level|interval|strategy|scale|prefix|tag)$"
)


def translate(text: str, request: Request, job: Translation | None = None) -> Translation:
    script = Script(text, request.variables, request.path)
    if fsdp2.commands_of(script):
        t = fsdp2.translate_script(script, request, job)
        t.notes += _notes_on(script)
        return t
    words = _training_command(script)
    start = next((n + 1 for n, word in enumerate(words) if word.endswith(".py")), 0)
    program = _program(words)
    if _OTHER_JOBS.search(program):
        raise UserError(f"{program} does not train a decoder, so there is no run to convert.")
    arguments, notes = words[start:], list[str]()
    if not script.unread:
        arguments, notes = open_values.without_unset_groups(arguments)
    flags, strays = _flags(arguments)
    kind = "a Megatron or MindSpeed command"
    t = Translation(kind, TABLE, open_values.with_paths_named(flags), request)
    t.notes += notes + _notes_on(script)
    for word in strays:
        t.refuse(
            "Only running the script would tell which flags this holds. "
            "Give variables={NAME:value}, or take it out.",
            word,
        )
    t.enclose_in(launch.translate(words[: max(0, start - 1)], script.slurm_options, request))
    if job:
        t.enclose_in(job)
    if program == "finetune_llama.py":
        tuning.imply_instructions(t)
    for part in (model, hybrids, experts, schedule, data, training, layout, tuning):
        part.translate(t)
    if "deepspeed-config" in t:
        deepspeed.translate(t, str(flags["deepspeed-config"]), script.files, request)
    open_values.account_for(t, flags, request)
    _name_what_is_lacking(t)
    return t


def _program(words: Sequence[str]) -> str:
    """The name of the Python file that a command starts."""
    return next((word.rpartition("/")[2] for word in words if word.endswith(".py")), "")


def _notes_on(script: Script) -> list[str]:
    notes = []
    if script.unread:
        names = UNKNOWN.sub("...", ", ".join(dict.fromkeys(script.unread)))
        notes.append(f"These files that the script sources were not read: {names}.")
    if script.taken_as_unset:
        names = ", ".join(f"${name}" for name in dict.fromkeys(script.taken_as_unset))
        notes.append(f"The script's conditions were followed with these unset: {names}.")
    return notes


def _name_what_is_lacking(t: Translation) -> None:
    methods = {f"We do not have {method}.": method for method in LACKING}
    t.lacking += [methods[text] for _, text in t.findings().values() if text in methods]
    t.lacking[:] = dict.fromkeys(t.lacking)


def _training_command(script: Script) -> list[str]:
    found = {tuple(words) for words in script.commands if _SIGNS.search(" ".join(words))}
    # A script may convert weights or tokenize data first, with some of the same flags.
    found = {words for words in found if not _OTHER_JOBS.search(_program(words))} or found
    if len(found) > 1:
        raise UserError(f"The script has {len(found)} training commands. Keep one of them.")
    if not found:
        unknown = [word for words in script.commands for word in words if is_unknown(word)]
        hint = f" Only running it would tell {unknown[-1]}." if unknown else ""
        if any(word.endswith("rlhf_gpt.py") for words in script.commands for word in words):
            raise UserError(
                "rlhf_gpt.py starts MindSpeed-RL, another trainer, whose YAML is not read. "
                "Start from +experiment=grpo."
            )
        raise UserError(
            "This is no YAML recipe, and has no command with Megatron's flags, such as "
            f"--num-layers.{hint}"
        )
    # A flag at the start of a command shows that the line before it ended too early.
    for words in script.commands:
        if words[0].startswith("--") and len(script.commands) > 1:
            raise UserError(f"A command starts with {words[0]}. End the line before it with \\.")
    return list(found.pop())


def _flags(words: list[str]) -> tuple[Values, list[str]]:
    """As argparse reads them, where the last one wins; and unknown words that may be flags."""
    flags: dict[str, Any] = {}
    strays: list[str] = []
    for name, values in launch.grouped(words):
        if name and TABLE.rule_of(name) is None:
            longer = [each for each in TABLE.rules if each.startswith(name) and "*" not in each]
            name = longer[0] if len(longer) == 1 else name
        rule = TABLE.rule_of(name)
        if not name or (rule and rule.status is Status.IDLE):
            strays += filter(UNKNOWN.fullmatch, values[bool(_NAMING.search(name)) :])
        elif len(values) > 1 and not _is_a_path(name, values):
            strays += filter(is_unknown, values[1:])
            values = [values[0], *(value for value in values[1:] if not is_unknown(value))]
        if name:
            flags[name] = values if len(values) > 1 else values[0] if values else True
    return flags, strays


def _is_a_path(flag: str, values: list[str]) -> bool:
    """Whether all its words belong to it, as in a list of weights and paths."""
    is_weighted = len(values) % 2 == 0 and re.fullmatch(r"[\d.e-]+", values[0]) is not None
    return flag.endswith("split-paths") or (flag.endswith("data-path") and is_weighted)
