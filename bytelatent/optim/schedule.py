"""Learning rates, as a function of the step alone: a resume has no scheduler state to lose."""

import math

from bytelatent.optim.config import OptimConfig


def learning_rate(config: OptimConfig, done: int, steps: int) -> float:
    """The rate of the update that follows `done` of `steps` updates."""
    if done < config.warmup:
        return config.lr * done / config.warmup
    if not (progress := decay_progress(config, done, steps)):
        return config.lr
    left = (1 + math.cos(math.pi * progress)) / 2 if config.scheduler == "cosine" else 1 - progress
    return config.lr * (config.lr_min_ratio + (1 - config.lr_min_ratio) * left)


def decay_progress(config: OptimConfig, done: int, steps: int) -> float:
    """0 until the rate begins to decay, and 1 once it has reached its floor."""
    steps = config.decay_steps or steps
    decay_start: float = config.warmup
    if config.scheduler == "wsd":
        decay_start = max(decay_start, steps * (1 - config.decay_fraction))
    if config.scheduler == "constant" or done <= decay_start:
        return 0.0
    return 1.0 if done >= steps else (done - decay_start) / (steps - decay_start)
