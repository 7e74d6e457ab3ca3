"""When to save, and what."""

import math

from bytelatent.checkpoint.saver import Saver
from bytelatent.checkpoint.store import Manifest
from bytelatent.checkpoint.tensors import named_tensors
from bytelatent.core.errors import UserError
from bytelatent.train.loop import Callback, Loop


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
        if not math.isfinite(loop.metrics()["grad_norm"]):
            raise UserError(
                f"Training has diverged: the gradient of step {loop.step} is not finite. It is not "
                "saved, so earlier checkpoints stay. Try a lower optim.lr or a longer optim.warmup."
            )
        shares = loop.world.gather(loop.source.state())
        self._saver.start(
            self._manifest.model_copy(update={"step": loop.step, "tokens": loop.tokens}),
            named_tensors(loop.model, loop.optimizer.tensors()),
            {key: value for share in shares for key, value in share.items()},
            evaluate=is_for_eval and self._evaluates,
        )
        if loop.is_over:
            with loop.world.together():
                self._saver.wait()

    def close(self) -> None:
        self._saver.close()
