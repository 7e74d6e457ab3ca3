"""Records the data's position often enough that any step's batch can soon be read again."""

from typing import Any

from bytelatent.checkpoint.positions import DataPosition, PositionStore
from bytelatent.train.loop import Callback, Loop


class Positions(Callback):
    """Besides every `freq` steps, it records wherever the order may break: at a start, whose
    config may be new, and at a rollback, which passes over batches."""

    def __init__(self, store: PositionStore, freq: int, config: dict[str, Any]) -> None:
        self._store, self._freq, self._config = store, freq, config

    def on_start(self, loop: Loop) -> None:
        # The source is a batch ahead where an interrupted step is about to be tried again.
        if loop.step < loop.steps and not loop.holds_batches:
            self._record(loop, is_a_break=True)
        if (go_back := loop.go_back) is None:
            return

        def go_back_and_record(loop: Loop) -> bool:
            if went_back := go_back(loop):
                self._record(loop, is_a_break=True)
            return went_back

        loop.go_back = go_back_and_record

    def after_step(self, loop: Loop) -> None:
        if loop.step % self._freq == 0:
            self._record(loop)

    def _record(self, loop: Loop, is_a_break: bool = False) -> None:
        state = loop.data_state()
        if loop.world.is_main:
            if is_a_break:
                self._store.forget_after(loop.step)
            self._store.add(DataPosition(loop.step, self._config, state))
