"""The values that only running a script would tell, and that a conversion can do without."""

import re

from bytelatent.convert.shell_values import UNKNOWN, is_unknown
from bytelatent.convert.translation import Request, Translation, Values

# Their flag -> our key. A path belongs to a site and not to the recipe, so the user sets it later.
PATHS = {
    "data-path": "data.sources",
    "train-data-path": "data.sources",
    "train-weighted-split-paths": "data.sources",
    "tokenizer-model": "data.tokenizer.path",
    "tokenizer-name-or-path": "data.tokenizer.path",
    "load": "init_from",
    "pretrained-checkpoint": "init_from",
    "load-teacher": "objective.teacher",
    "ref-model": "objective.reference",
    "reward-model": "objective.reward.model",
    "lora-load": "lora.load",
}
# Paths that are only compared, or that no run here reads.
_UNREAD: tuple[str, ...] = ("save", "vocab-file", "merge-file", "data-path2", "valid-data-path")
_UNREAD += ("valid-weighted-split-paths", "deepspeed-config")
# They decide nothing that is learned. Scripts often work them out from the number of GPUs.
_OPTIONAL: tuple[str, ...] = (
    "moe-expert-parallel-size",
    "expert-model-parallel-size",
    "micro-batch-size",
)
_OPTIONAL += ("save-interval", "eval-interval", "log-interval", "eval-iters")
_BLANK = re.compile(r"<.*>|\$\w+(?=,|$)")
_GROUP_OF_FLAGS = re.compile(r"⟦(\$\w*(?:ARGS|OPTIONS|OPTS|PARAMS))⟧", re.IGNORECASE)


def without_unset_groups(words: list[str]) -> tuple[list[str], list[str]]:
    """A variable such as $EXTRA_ARGS that the script never sets is empty, as in a fresh shell.

    Returns the other words, and a note if there were such variables.
    """
    kept, names = list[str](), list[str]()
    for before, word in zip(["", *words], words, strict=False):
        if (group := _GROUP_OF_FLAGS.fullmatch(word)) and before[2:] not in PATHS:
            names.append(group[1])
        else:
            kept.append(word)
    note = (
        f"The script never sets {' or '.join(names)}, so no flags come from there. If your "
        "environment has some, give them in variables."
    )
    return kept, [note] if names else []


def with_paths_named(flags: Values) -> Values:
    """A path keeps the name of the variable or the blank that stands in it."""
    named = dict(flags)
    for flag in flags.keys() & {*PATHS, *_UNREAD}:
        words = flags[flag] if isinstance(flags[flag], list) else [flags[flag]]
        sources = UNKNOWN.findall(" ".join(map(str, words)))
        is_a_resume = flag == "load" and flags[flag] == flags.get("save")
        if sources and (flag in _UNREAD or is_a_resume or all(map(_BLANK.match, sources))):
            named[flag] = [UNKNOWN.sub(_name_of, word) for word in words]
    return named


def _name_of(unknown: re.Match[str]) -> str:
    blank = _BLANK.match(unknown[1])
    return "_".join(blank[0].split()) if blank else "$(...)"


def account_for(t: Translation, flags: Values, request: Request) -> None:
    """Once the rest is translated. `flags` are as the script gave them."""
    for flag in (flag for flag, value in flags.items() if is_unknown(str(value))):
        ours = PATHS.get(flag, "")
        if flag in t and ours in t.ours and ours not in request.overrides:
            t.notes.append(f"Set {ours}: the script leaves --{flag} open, as {t.text(flag)}.")
        elif flag in _OPTIONAL and (flag != "micro-batch-size" or "global-batch-size" in t):
            t.skip(
                "Only running the script would tell it. It decides nothing that is learned.", flag
            )
            if (ours := t.table.rules[flag].text) not in request.overrides:
                t.notes.append(f"{ours} has its default: only running would tell --{flag}.")
