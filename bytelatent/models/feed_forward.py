"""The dense feed-forward."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.models.config import ModelConfig
from bytelatent.models.layers import ACTIVATIONS, Linear
from bytelatent.models.ops.fused.fusion import Fusion
from bytelatent.models.ops.fused.projections import can_join, joined

_LAYER_SERIALS = 2**40 + 1


class TokenInfo(NamedTuple):
    """What a feed-forward may be told of the tokens in training. Each is [rows, length]."""

    is_real: Tensor
    """False for padding."""
    serials: Tensor
    """Count up along a row, and differ between rows and layers, but not between layouts."""

    def at(self, layer: int) -> "TokenInfo":
        return self._replace(serials=self.serials + layer * _LAYER_SERIALS)


class FeedForward(nn.Module):
    """Two matrices with an activation between them, or three as in SwiGLU
    (https://arxiv.org/abs/2002.05202). `register_part` makes a subclass available to configs."""

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        dim, bias = config.dim, config.ffn_bias
        self.activation = ACTIVATIONS[config.activation]
        self.gate = Linear(config, dim, width, bias) if config.ffn_gated else None
        self.up = Linear(config, dim, width, bias)
        self.down = Linear(config, width, dim, bias, ends_branch=True)
        self.fusion = Fusion()

    def forward(self, x: Tensor, traffic: TokenInfo | None = None) -> tuple[Tensor, Any]:
        """Returns the output [rows, length, dim], and statistics, of which this one has none."""
        return self.down(self._hidden(x)), None

    def _hidden(self, x: Tensor) -> Tensor:
        """[rows, length, dim] -> [rows, length, width]."""
        if self.gate is None:
            return self.activation(self.up(x))
        if not (self.fusion.joins_projections and can_join(x, (self.gate, self.up))):
            return self.activation(self.gate(x)) * self.up(x)
        gate_and_up = joined(x, (self.gate, self.up))
        if self.fusion.swiglu is not None and self.activation is F.silu:
            return self.fusion.swiglu(gate_and_up)
        gate, up = gate_and_up.chunk(2, dim=-1)
        return self.activation(gate) * up
