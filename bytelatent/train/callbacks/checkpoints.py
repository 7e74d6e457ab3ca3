"""When to save, and what."""

import logging

from bytelatent.checkpoint.saver import Saver
from bytelatent.checkpoint.store import Checkpoint, Manifest
from bytelatent.parallel.world import World
from bytelatent.train.loop import Callback, Loop

logger = logging.getLogger(__name__)


class Checkpoints(Callback):
    def __init__(self, saver: Saver, manifest: Manifest, evaluates: bool) -> None:
        """`manifest` needs only its step and tokens brought up to date."""
        self._saver, self._manifest, self._evaluates = saver, manifest, evaluates

    def after_step(self, loop: Loop) -> None:
        self._saver.check()
        config = self._saver.config
        is_for_eval = config.eval.is_due(loop.step) or loop.step == loop.steps
        if not (is_for_eval or config.dump.is_due(loop.step) or loop.is_over):
            return
        if loop.optimizer.guard.counts["in_a_row"] and not (is_for_eval or loop.is_over):
            # If the weights are at fault, saving them could prune the last good ones.
            logger.warning("Step %d is not saved, since its update was skipped.", loop.step)
            return
        self._saver.start(
            self._manifest.model_copy(update={"step": loop.step, "tokens": loop.tokens}),
            loop.tensors(),
            loop.data_state(),
            evaluate=is_for_eval and self._evaluates,
        )
        if loop.is_over:
            with loop.world.together():
                self._saver.wait()

    def close(self) -> None:
        self._saver.close()


def find_damage(world: World, checkpoint: Checkpoint) -> str | None:
    """Collective: each rank reads a share of the files."""
    with world.together():
        mine = checkpoint.find_damage(slice(world.rank, None, world.size))
    return next(filter(None, world.gather(mine)), None)
