"""The hooks through which a feature runs on the emulated GPU, without its files or its values.

The kernels there compute nothing, so typical values take the place of what weights would decide.
"""

from contextlib import AbstractContextManager, nullcontext

from bytelatent.config.schema import RunConfig
from bytelatent.core.built_ins import STAND_INS
from bytelatent.system.files import Row
from bytelatent.train.loop import Loop


class StandIn:
    """Its hooks are called in this order. By default each does nothing."""

    def record(self, config: RunConfig) -> Row | None:
        """A made-up one that fills a row, where each byte is a token. Without one, it is text."""
        return None

    def changes(self, config: RunConfig) -> dict[str, object]:
        """Dotted key -> a value that needs no file, or that makes the fullest update."""
        return {}

    def typical_values(self) -> AbstractContextManager[object]:
        """The run is built and updated within it. It must add no launches."""
        return nullcontext()

    def after_building(self, loop: Loop, vocab_size: int) -> None:
        """May replace the loop's parts."""

    def before_update(self, loop: Loop) -> None:
        """Makes the next update like the last."""


def stand_ins_of(config: RunConfig) -> list[StandIn]:
    return [stand_in() for stand_in in STAND_INS.among(config.features)]


def words(length: int) -> str:
    """A text of so many bytes."""
    return ("word " * length)[: max(1, length - 1)] + "."
