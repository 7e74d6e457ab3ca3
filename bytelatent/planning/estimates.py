"""The hooks through which a feature tells the planner of the memory that it adds."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bytelatent.planning.setting import Setting


class Estimate:
    """Each figure is in bytes, on one rank, unless it says otherwise."""

    def other_flops(self, setting: "Setting") -> float:
        """That other models spend on each token that is trained on."""
        return 0

    def resident(self, setting: "Setting", rank: int) -> float:
        """Of other models, which a pipeline rank holds all the time."""
        return 0

    def saved_by_pass(self, setting: "Setting") -> float:
        """For the backward pass, besides what the decoder's own blocks save."""
        return 0

    def between_updates(self, setting: "Setting") -> float | None:
        """The workspace of whatever it does between two updates, if it does anything."""
        return None
