"""The flags of a run's length, its batch size and the course of its learning rate."""

import re
from bisect import bisect_right
from itertools import accumulate, pairwise

from bytelatent.convert.translation import Translation, as_number
from bytelatent.data.config import DataConfig, RampUpConfig

_STAIRS = "step-batch-size-schedule"
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def translate(t: Translation) -> None:
    for part in (_ramp_up, _length, _learning_rate):
        part(t)


def _stairs(t: Translation) -> list[tuple[int, int]]:
    """Megatron-LM's batch sizes, each after the number of rows from which it holds."""
    entries = [re.fullmatch(r"(\d+\.?\d*)([KMBT]?):([1-9]\d*)", x) for x in t.text(_STAIRS).split()]
    return [
        (int(float(entry[1]) * _UNITS[entry[2]]) // t.size("data.seq_len"), int(entry[3]))
        for entry in entries
        if entry and all(entries)
    ]


def _ramp_up(t: Translation) -> None:
    flag = t.first("rampup-batch-size", _STAIRS)
    if flag not in t:
        return
    stairs = _stairs(t)
    match as_number(t.words(flag)):
        case [int(start), int(increment), int(samples)] if start == increment > 0:
            steps = 2 * samples // t.size("data.global_batch_size")
        case _ if stairs and all(a < b and m < n for (a, m), (b, n) in pairwise(stairs)):
            (_, start), (samples, full) = stairs[0], stairs[-1]
            t.put("data.global_batch_size", full, flag)
            steps = 2 * samples // full
        case _:
            t.need("data.ramp_up", "A batch grows by the size it starts at.", flag)
            return
    if steps:
        t.put("data.ramp_up", {"rows": start, "steps": steps}, flag)
        t.notes.append(
            f"The batch grows by {start} rows at a time, and spends as many steps on each size, "
            "not as many samples. Lengths in samples or tokens keep their data, so their steps "
            "differ from Megatron's. The learning rate moves by steps here, and there by samples."
        )


def _ramp(t: Translation) -> list[int]:
    """The rows taken after 0, 1, ... updates, up to the end of the ramp-up."""
    ramp = t.final_value("data.ramp_up") or {}
    rows, steps = (t.size(f"data.ramp_up.{key}", ramp.get(key, 0)) for key in ("rows", "steps"))
    data = DataConfig.model_construct(
        global_batch_size=t.size("data.global_batch_size"),
        ramp_up=RampUpConfig.model_construct(rows=rows, steps=steps),
    )
    return [0, *accumulate(map(data.rows_after, range(steps if rows else 0)))]


def _steps_for(t: Translation, rows: float) -> int:
    """The whole updates that so many rows fill."""
    taken = _ramp(t)
    beyond = max(0, rows - taken[-1]) // t.size("data.global_batch_size")
    return bisect_right(taken, rows) - 1 + int(beyond)


def _rows_in(t: Translation, steps: int) -> int:
    taken = _ramp(t)[: steps + 1]
    return taken[-1] + (steps + 1 - len(taken)) * t.size("data.global_batch_size")


def _rows_on_stairs(stairs: list[tuple[int, int]], steps: int) -> int:
    """Those that Megatron takes in so many updates."""
    rows = 0
    for (_, size), (end, _) in pairwise(stairs):
        updates = min(steps, max(0, -(-(end - rows) // size)))
        rows, steps = rows + updates * size, steps - updates
    return rows + steps * stairs[-1][1]


def _in_steps(t: Translation, flag: str, end: int = 0) -> int:
    """A length that `flag` counts in updates, samples or tokens.

    It counts from the first update, or back from the update `end`.
    """
    stairs = _stairs(t)
    if flag.endswith("iters") and not stairs:
        return int(t.number(flag))
    if not t.size("data.global_batch_size", 0):
        t.need("data.global_batch_size", "Steps follow from it only with the batch.", flag)
    rows = t.number(flag)
    if flag == "train-iters":
        rows = _rows_on_stairs(stairs, rows)
    elif flag.endswith("iters"):  # Megatron's learning rate counts them as full batches
        rows *= t.size("data.global_batch_size")
    elif flag.endswith("tokens"):
        rows //= t.size("data.seq_len")
    if end:
        return end - _steps_for(t, max(0, _rows_in(t, end) - rows))
    return _steps_for(t, rows)


def _length(t: Translation) -> None:
    flag = t.first("train-iters", "train-samples", "train-tokens")
    if flag not in t:
        t.need("steps", "It is missing.", flag)
        return
    t.put("steps", _in_steps(t, flag), flag)
    if "train-tokens" in t:  # the run ends with the update that reaches them, if not before
        reaching = _steps_for(t, (t.count("train-tokens") - 1) // t.size("data.seq_len")) + 1
        limit = reaching if flag == "train-tokens" else t.ours["steps"]
        t.put("steps", min(limit, reaching), "train-tokens")


def _counting(t: Translation, stem: str) -> str:
    """The flag that gives a length. In Megatron-DeepSpeed, tokens win."""
    return t.first(f"{stem}-tokens", f"{stem}-iters", f"{stem}-samples")


def _learning_rate(t: Translation) -> None:
    steps = t.size("steps")
    styles = {name: name.lower() for name in ("linear", "cosine", "constant", "WSD")}
    styles["inverse-square-root"] = "inv_sqrt"
    style = t.choose("optim.scheduler", "lr-decay-style", styles, "linear")
    flag = _counting(t, "lr-decay")
    if flag not in t and "train-tokens" in t:  # which may end the run before the decay does
        flag = t.first("train-iters", "train-samples", flag)
    decay = _in_steps(t, flag) if flag in t else 0
    if decay and style == "inv_sqrt" and decay < steps:
        t.refuse("inv_sqrt does not drop to its floor before the run ends.", flag)
    elif style not in ("constant", "inv_sqrt") and decay not in (0, steps, t.ours.get("steps")):
        t.put("optim.decay_steps", decay, flag)
    else:
        t.credit("steps", flag)
    _warmup(t, decay or steps)
    if style == "wsd":
        flag = _counting(t, "lr-wsd-decay")
        last = _in_steps(t, flag, end=decay or steps) if flag in t else 0
        t.put("optim.decay_fraction", last / (decay or steps), flag)
        if t.text("lr-wsd-decay-style", "exponential") != "linear":
            t.refuse("wsd decays linearly here.", "lr-wsd-decay-style")


def _warmup(t: Translation, decay_steps: int) -> None:
    if (flag := _counting(t, "lr-warmup")) in t:
        warmup = _in_steps(t, flag)
    else:
        flag = "lr-warmup-fraction"
        warmup = round(t.number(flag) * decay_steps)
        if len(_ramp(t)) > 1:  # it is a share of the samples
            warmup = _steps_for(t, t.number(flag) * _rows_in(t, decay_steps))
    t.put("optim.warmup", warmup, flag)
    if warmup and t.number("lr-warmup-init"):
        t.credit("optim.warmup", "lr-warmup-init")
        t.notes.append(
            f"The rate rises from 0 over the {warmup} steps of the warm-up, and not from "
            f"--lr-warmup-init {t.text('lr-warmup-init')}."
        )
