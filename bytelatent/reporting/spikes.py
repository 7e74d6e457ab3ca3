"""Finds the spikes in a run's loss, which a chart of the whole run would average away."""

import math
import re
from array import array
from pathlib import Path
from typing import NamedTuple

import numpy as np

_STEP_AND_LOSS = re.compile(rb'\{"step": (\d+),.*?"loss": (null|[-+.e\d]+)')
_BLOCK = 8  # Each row is set against the block of so many rows before its own.
_TIMES_THE_NOISE, _LEAST_RISE = 6, 0.05
_ROWS_AROUND = 30


class Spike(NamedTuple):
    step: int
    loss: float
    """Infinite where it was not finite."""
    level: float
    """The loss before it."""
    steps_around: range


def find_spikes(metrics: Path, most: int) -> list[Spike]:
    """The highest, in order of step. It reads every row, but parses only two numbers of each."""
    steps, losses = _read_losses(metrics)
    blocks = (len(losses) - 1) // _BLOCK
    if blocks < 1:
        return []
    before = np.nan_to_num(losses[: blocks * _BLOCK], posinf=1e30).reshape(blocks, _BLOCK)
    wobbles = np.median(np.abs(np.diff(before)), axis=1)
    noise = np.maximum(wobbles, np.median(wobbles))
    levels = np.median(before, axis=1)
    allowed = np.maximum(_TIMES_THE_NOISE * noise, _LEAST_RISE * np.abs(levels))

    later = losses[_BLOCK:]
    excess = later - np.repeat(levels + allowed, _BLOCK)[: len(later)]
    spikes: list[Spike] = []
    while len(spikes) < most and excess.max() > 0:
        place = int(excess.argmax())
        excess[max(0, place - _ROWS_AROUND) : place + _ROWS_AROUND] = 0
        row = place + _BLOCK
        first = steps[max(0, row - _ROWS_AROUND)]
        last = steps[min(row + _ROWS_AROUND, len(steps) - 1)]
        level = float(levels[place // _BLOCK])
        spikes.append(Spike(steps[row], float(losses[row]), level, range(first, last + 1)))
    return sorted(spikes)


def _read_losses(metrics: Path) -> "tuple[array[int], np.ndarray]":
    steps, losses = array("q"), array("d")
    if metrics.exists():
        with metrics.open("rb") as file:
            for match in filter(None, map(_STEP_AND_LOSS.match, file)):
                steps.append(int(match[1]))
                losses.append(math.inf if match[2] == b"null" else float(match[2]))
    return steps, np.array(losses)
