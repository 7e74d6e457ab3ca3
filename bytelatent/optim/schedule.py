"""Schedules, as functions of the step alone: a resume has no scheduler state to lose."""

import math

from bytelatent.optim.config import OptimConfig


def learning_rate(config: OptimConfig, done: int, steps: int) -> float:
    """The rate of the update that follows `done` of `steps` updates."""
    step, length = _within_schedule(config, done, steps)
    if step < config.warmup:
        return config.lr * step / config.warmup
    floor = config.lr_min_ratio
    if config.scheduler == "inv_sqrt":
        return config.lr * max((config.warmup / step) ** config.exp_factor, floor)

    progress = decay_progress(config, done, steps)
    if config.scheduler == "lingua_wsd":  # https://arxiv.org/abs/2410.05192
        return config.lr / (1 - progress + progress / floor)
    left = 1 - progress
    if config.scheduler == "cosine" and progress < 1:
        # As in Lingua, the cycles count the warm-up's steps and the phase does not.
        is_restart = step // (length * config.cycle_length) % 2 == 1
        wave = math.cos(math.pi * progress**config.cosine_theta / config.cycle_length)
        left = (1 - wave if is_restart else 1 + wave) / 2
    return config.lr if left == 1 else config.lr * (floor + (1 - floor) * left)


def decay_progress(config: OptimConfig, done: int, steps: int) -> float:
    """0 until the rate begins to decay, and 1 at the decay's end."""
    step, end = _within_schedule(config, done, steps)
    start: float = config.warmup
    if config.scheduler == "wsd":
        start = max(start, end * (1 - config.decay_fraction))
    if config.scheduler == "lingua_wsd" and config.warmup <= step < end:
        cycle = max(1, int(end * config.cycle_length))
        end = cycle * (step // cycle + 1)
        start = end - int(end * config.decay_fraction)
    if config.scheduler == "constant" or step <= start:
        return 0.0
    return 1.0 if step >= end else (step - start) / (end - start)


def weight_decay_ratio(config: OptimConfig, share_done: float) -> float:
    """Multiplies every weight decay, once that share of the run's rows has been trained on."""
    if (schedule := config.weight_decay_schedule) is None:
        return 1.0
    moved = share_done if schedule.shape == "linear" else (1 - math.cos(math.pi * share_done)) / 2
    return schedule.start + (schedule.end - schedule.start) * moved


def _within_schedule(config: OptimConfig, done: int, steps: int) -> tuple[int, int]:
    """The updates done and the schedule's length, both counted from its start."""
    start = config.schedule_start
    return max(0, done - start), (config.decay_steps or steps) - start
