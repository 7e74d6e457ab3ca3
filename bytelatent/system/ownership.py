"""Tells what a run wrote from a user's files of the same names, by their contents."""

import json
from pathlib import Path

_OPENING_BYTES = 2**16
_REPORT_SIGNATURE = b" by bytelatent</p>"
_ENVIRONMENT_KEYS = {"command", "hardware", "python"}


def is_our_report(path: Path) -> bool:
    return _REPORT_SIGNATURE in _opening(path)


def is_our_failure_log(path: Path) -> bool:
    return _opening(path).startswith(b"==== rank ")


def is_our_environment(path: Path) -> bool:
    try:
        facts = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(facts, dict) and facts.keys() >= _ENVIRONMENT_KEYS


def _opening(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(_OPENING_BYTES)
