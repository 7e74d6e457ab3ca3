"""The section `model.mtp`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeInt, PositiveFloat

from bytelatent.core.schema import Section
from bytelatent.models.network import require

if TYPE_CHECKING:
    from bytelatent.models.config import ModelConfig


class MtpConfig(Section):
    decisive_on_resume = ("loss_weight",)

    depth: NonNegativeInt = 0
    """Further tokens that are predicted, after the next one."""
    kind: Literal["sequential", "parallel"] = "sequential"
    """For each, DeepSeek-V3's module with a block of its own, or Lingua's bare head."""
    loss_weight: PositiveFloat | None = None
    """Of the mean of their losses. Unset, 0.1; for parallel heads the depth, which sums them."""

    @property
    def has_blocks(self) -> bool:
        return self.depth > 0 and self.kind == "sequential"

    @property
    def weight_of_each(self) -> float:
        usual = 0.1 if self.kind == "sequential" else self.depth
        return (self.loss_weight or usual) / self.depth

    def layers_after(self, last: int) -> list[int]:
        """Its blocks' numbers go on from the trunk's."""
        return list(range(last + 1, last + 1 + self.depth)) if self.has_blocks else []

    def caveats(self) -> Iterator[str]:
        for key in self.changed_keys() if not self.depth else ():
            yield f"model.mtp.{key} does nothing while model.mtp.depth is 0."


def check_mtp(model: "ModelConfig") -> None:
    if model.mtp.depth:
        require(model, "model.mtp.depth", **dict.fromkeys(model.network_sections))
