"""Reports the updates that the optimizer's guard refused, and goes back from them if asked to."""

import logging
from functools import partial

from bytelatent.checkpoint.saver import Saver
from bytelatent.checkpoint.tensors import CheckpointTensors
from bytelatent.core.errors import DIVERGED, UserError
from bytelatent.optim.config import SpikesConfig
from bytelatent.system.run_folder import RunFolder
from bytelatent.train.callbacks.checkpoints import find_damage
from bytelatent.train.loop import Callback, Loop

logger = logging.getLogger(__name__)

_REMEDY = "Its checkpoints are intact. Try a lower optim.lr or a longer optim.warmup"


class Spikes(Callback):
    """Looks only at the steps that are logged or saved, which wait for the device anyway."""

    def __init__(self, config: SpikesConfig, freq: int, saver: Saver, folder: RunFolder) -> None:
        self._config, self._freq, self._saver, self._folder = config, freq, saver, folder
        self._reported = 0

    def on_start(self, loop: Loop) -> None:
        self._reported = int(loop.optimizer.guard.counts["skipped"])
        loop.go_back = self._roll_back if self._config.max_rollbacks else None

    def after_step(self, loop: Loop) -> None:
        if not (
            loop.step % self._freq == 0 or self._saver.config.is_due(loop.step) or loop.is_over
        ):
            return
        counts = {name: int(count) for name, count in loop.optimizer.guard.counts.items()}
        if new := counts["skipped"] - self._reported:
            logger.warning(
                "By step %d, %d more update(s) were skipped: a gradient was %s.",
                *(
                    loop.step,
                    new,
                    "not finite or an outlier" if self._config.factor else "not finite",
                ),
            )
        self._reported = counts["skipped"]
        if counts["most_in_a_row"] > self._config.max_skips:
            raise UserError(
                f"{DIVERGED}: by step {loop.step}, more than optim.spikes.max_skips="
                f"{self._config.max_skips} updates in a row were skipped. {_REMEDY}."
            )

    def _roll_back(self, loop: Loop) -> bool:
        """The data does not go back, so the batches since the checkpoint are passed over."""
        counts, world = loop.optimizer.guard.counts, loop.world
        if not counts["in_a_row"]:
            return False
        with world.together():
            self._saver.wait()
        with world.together():
            checkpoint, damaged = self._saver.store.newest_sound(partial(find_damage, world))
        if checkpoint is None:
            return False  # before the first save, skipping is all there is
        if (done := int(counts["rollbacks"])) >= self._config.max_rollbacks:
            raise UserError(
                f"Step {loop.step} has a spike, and optim.spikes.max_rollbacks={done} are used up. "
                f"{_REMEDY}, more rollbacks, or a higher optim.spikes.factor."
            )
        saved = checkpoint.manifest
        logger.warning(
            "Step %d has a spike. Rolling back to step %d, without the data since (%d/%d).",
            *(loop.step, saved.step, done + 1, self._config.max_rollbacks),
        )
        with world.together():
            loop.restore(CheckpointTensors(checkpoint))
            for step, cause in damaged.items() if world.is_main else ():
                logger.error(
                    "Set aside as damaged (%s): %s", cause, self._saver.store.set_aside(step)
                )
            if world.is_main:
                self._folder.rewind(saved.step, keep_changes=True)
        counts["rollbacks"].fill_(done + 1)
        loop.step, loop.tokens, self._reported = saved.step, saved.tokens, int(counts["skipped"])
        return True
