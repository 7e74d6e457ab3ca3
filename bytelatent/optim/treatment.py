"""Which rule updates each parameter, and how fast."""

from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor

from bytelatent.optim.config import OptimConfig


class Treatment(NamedTuple):
    is_orthogonal: bool
    rate: float
    """Multiplies the schedule's, for the update but not for the weight decay."""
    decays: bool


def treatment_of(
    name: str, parameter: Tensor, config: OptimConfig, narrowing: float, hidden: Collection[str]
) -> Treatment:
    """`narrowing` is muP's base width over the model's. `hidden` names the matrices that lie
    between the embedding and the head."""
    decays = config.decay_vectors or parameter.ndim > 1
    if config.name == "muon" and name in hidden:
        # The first factor grows as the root of the width, and a spectral step must not.
        like_adamw = 0.2 * max(parameter.shape[-2:]) ** 0.5
        return Treatment(True, like_adamw * config.muon.lr_ratio * narrowing**0.5, decays)
    reads_the_width = parameter.ndim > 1 and not name.endswith(("embedding.weight", "adapter.b"))
    return Treatment(False, narrowing if reads_the_width else 1.0, decays)
