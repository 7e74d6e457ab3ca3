"""The rollouts that a report shows."""

import math
from itertools import groupby, islice
from typing import NamedTuple

from bytelatent.reporting.record import Record
from bytelatent.system.files import Row
from bytelatent.system.long_tables import count_lines, rows_from, rows_of_last_step

# These bound the page's size. rollouts.jsonl has everything.
_MOST_ROLLOUTS = 400
_MOST_CHARACTERS = 2000


class Shown(NamedTuple):
    prompt: str
    parts: list[tuple[str, bool]]
    """The completion's, each with whether the model wrote it."""
    rewards: dict[str, float | None]
    """Their sum and then each, named as in the metrics. Empty where samples are not judged."""


def rollouts_by_step(record: Record) -> dict[int, list[Shown]]:
    """The newest step first. A long run's are thinned by whole steps."""
    path = record.folder.rollouts
    stride = math.ceil(count_lines(path) / _MOST_ROLLOUTS) or 1
    steps = islice(groupby(rows_from(path), key=lambda row: row["step"]), 0, None, stride)
    by_step = {step: list(map(_shown, rows)) for step, rows in steps}
    if newest := rows_of_last_step(path):
        by_step[newest[0]["step"]] = list(map(_shown, newest))
    return dict(reversed(by_step.items()))


def prompt_as_text(prompt: str | list[Row]) -> str:
    if isinstance(prompt, str):
        return prompt
    return "".join(f"{turn['role']}: {turn.get('content')}\n" for turn in prompt)


def _shown(row: Row) -> Shown:
    turns = row.get("turns") or [{"role": "assistant", "content": row["text"]}]
    parts = [(_shortened(turn["content"]), turn["role"] == "assistant") for turn in turns]
    prompt = _shortened(prompt_as_text(row["prompt"]))
    total = {"reward": row["reward"]} if "reward" in row else {}
    each = {f"reward/{name}": value for name, value in row.get("rewards", {}).items()}
    return Shown(prompt, parts, total | each)


def _shortened(text: str) -> str:
    """It keeps both ends, since the answer comes last."""
    half = _MOST_CHARACTERS // 2
    if (left_out := len(text) - 2 * half) <= 0:
        return text
    return f"{text[:half]} [{left_out:,} characters left out] {text[-half:]}"
