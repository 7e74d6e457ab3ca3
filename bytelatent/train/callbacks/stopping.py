"""Ways for a run to end early."""

import math
import time

from bytelatent.core.errors import UserError
from bytelatent.train.config import StopConfig
from bytelatent.train.loop import Callback, Loop


class PlannedStop(Callback):
    def __init__(self, config: StopConfig) -> None:
        self._every = config.every_steps
        self._deadline = time.monotonic() + 60 * (config.after_minutes or math.inf)

    def before_step(self, loop: Loop) -> None:
        is_due = self._every is not None and (loop.step + 1) % self._every == 0
        loop.stop_requested |= is_due or time.monotonic() >= self._deadline


class DivergenceCheck(Callback):
    """At the steps that are logged, which wait for the device anyway."""

    def __init__(self, freq: int) -> None:
        self._freq = freq

    def after_step(self, loop: Loop) -> None:
        if loop.step % self._freq == 0:
            check_finite(loop)


def check_finite(loop: Loop) -> None:
    if not math.isfinite(loop.metrics()["grad_norm"]):
        raise UserError(
            f"Training has diverged: the gradient of step {loop.step} is not finite. It is not "
            "saved, so earlier checkpoints stay. Try a lower optim.lr or a longer optim.warmup."
        )
