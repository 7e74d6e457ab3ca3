"""Lets an override name any file, as in `data.sources={données (2).jsonl:1}`.

Hydra's grammar has neither such characters nor quotes for a mapping's keys. So these names pass
through Hydra in hexadecimal, and are restored afterwards.
"""

import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

_DISGUISE = "hex__"
_DISGUISED = re.compile(rf"{_DISGUISE}((?:[0-9a-f]{{2}})+)__")
_PLAIN = re.compile(r"[A-Za-z_][A-Za-z0-9_]*[./][A-Za-z0-9_./-]*")
# A name, in quotes or not, that is followed by its weight.
_WEIGHTED_NAME = re.compile(
    r"""(?<=[{,]) \s* (?: "([^"]*)" | '([^']*)' | ([^{},\\]+?) ) \s*
        (?= : \s* [-+]? [\d.] [\d_.eE+-]* \s* [,}] )""",
    re.VERBOSE,
)


def with_names_disguised(mapping: str) -> str:
    """Takes the text of a mapping from names to weights."""

    def as_key(match: re.Match[str]) -> str:
        name = match[1] or match[2] or match[3] or ""
        return name if _is_read_back(name) else _disguised(name)

    return _WEIGHTED_NAME.sub(as_key, mapping)


def as_dotted_entry(name: str) -> str:
    """For the end of a dotted key, as in `data.sources.NAME=2`, where Hydra allows still less."""
    return name if _is_read_back(name) and _parsed(f"key.{name}=1") else _disguised(name)


def _disguised(name: str) -> str:
    return f"{_DISGUISE}{name.encode(errors='surrogateescape').hex()}__"


def _is_read_back(name: str) -> bool:
    """Hydra also changes some names that it accepts: it takes 1.10 for the number 1.1."""
    if _PLAIN.fullmatch(name):  # Parsing is slow, and a mix may have thousands of names.
        return True
    override = _parsed(f"key={{{name}:1}}")
    mapping = override and override.value()
    return isinstance(mapping, dict) and list(map(str, mapping)) == [name]


def _parsed(argument: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(argument)
    except HydraException:
        return None


def restored_text(text: str) -> str:
    return _DISGUISED.sub(
        lambda name: bytes.fromhex(name[1]).decode(errors="surrogateescape"), text
    )


def with_names_restored(value: Any) -> Any:
    """An override's entry comes later than a file's of the same name, and so replaces it."""
    if not isinstance(value, dict):
        return value
    return {
        restored_text(key) if isinstance(key, str) else key: with_names_restored(inner)
        for key, inner in value.items()
    }
