"""The callbacks whose state checkpoints hold: those that a config lists, and the average."""

import logging

from torch import Tensor

from bytelatent.checkpoint.store import RUNNING_AVERAGE, Checkpoint
from bytelatent.checkpoint.tensors import CheckpointTensors
from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import CALLBACKS
from bytelatent.core.errors import UserError
from bytelatent.core.registry import check_options
from bytelatent.train.callbacks.average import RunningAverage
from bytelatent.train.loop import Callback, Loop

logger = logging.getLogger(__name__)


def build_own_callbacks(config: RunConfig) -> dict[str, Callback]:
    """By the names under which their state is saved. A name that is listed again gets a number."""
    callbacks: dict[str, Callback] = {}
    if decay := config.optim.average.decay:
        callbacks[RUNNING_AVERAGE] = RunningAverage(decay)
    seen: list[str] = []
    for name, options in config.named_callbacks:
        construct = CALLBACKS.find(name, "callbacks")
        check_options(construct, f"The entry {name} of callbacks", **options)
        callback = construct(**options)
        if not isinstance(callback, Callback):
            raise UserError(f"The callback {name} is not a subclass of Callback.")
        callbacks[f"{name}.{seen.count(name)}" if name in seen else name] = callback
        seen.append(name)
    return callbacks


def start_own_callbacks(loop: Loop, checkpoint: Checkpoint | None) -> None:
    """Each makes its state in `on_start`, and then gets back what it had.

    That comes from the `checkpoint` at a process's first start, and otherwise from memory.
    """
    earlier: dict[str, Tensor] = loop.callback_tensors() if loop.has_started else {}
    for callback in loop.own_callbacks.values():
        callback.on_start(loop)
    if checkpoint and not loop.has_started:
        stored = CheckpointTensors(checkpoint)
        loop.restore_callbacks(stored)
        _warn_of_unclaimed_state(loop, stored.under("callbacks"))
    for name, tensor in loop.callback_tensors().items():
        if name in earlier:
            tensor.detach().copy_(earlier[name])
    loop.has_started = True


def _warn_of_unclaimed_state(loop: Loop, stored: CheckpointTensors) -> None:
    """Under a pipeline, each rank claims only a part of it."""
    claimed = {name for names in loop.world.gather(list(loop.callback_tensors())) for name in names}
    for name in loop.own_callbacks:
        saved = {key for key in stored.names() if key.startswith(f"{name}.")}
        if lost := sorted(saved - claimed):
            logger.warning(
                "The callback %s starts without its saved %s. Its saved_tensors must have that "
                "by the end of on_start.",
                *(name, lost[0].removeprefix(f"{name}.")),
            )
