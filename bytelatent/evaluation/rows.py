"""The rows of evals.jsonl and samples.jsonl."""

from typing import Any

from bytelatent.system.files import Row

# A new row takes the place of one that agrees with it on these keys.
IDENTITY = ("step", "task", "metric", "filter", "prompt")
# The tasks of a running average are named with it.
AVERAGE_PREFIX = "average/"

_SAMPLE = {"step": int, "prompt": str, "text": str}
_SCORE = {"step": int, "task": str, "metric": str, "value": float | int | None}
_SCORE_EXTRAS = {"stderr": float | int | None, "filter": str}


def identity_of(row: Row) -> tuple[Any, ...]:
    return tuple(map(row.get, IDENTITY))


def is_our_row(row: object, is_a_sample: bool) -> bool:
    """It has all the keys that an evaluation writes, and no other."""
    required: dict[str, Any] = _SAMPLE if is_a_sample else _SCORE
    allowed = required if is_a_sample else required | _SCORE_EXTRAS
    if not (isinstance(row, dict) and required.keys() <= row.keys() <= allowed.keys()):
        return False
    return all(isinstance(value, allowed[key]) for key, value in row.items())
