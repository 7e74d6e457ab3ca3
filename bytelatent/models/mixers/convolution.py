"""The short convolution that lets a recurrent layer see the last few tokens exactly."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.roles import Role
from bytelatent.core.shards import compute_weight
from bytelatent.models.initial_values import Constant, TruncatedNormal
from bytelatent.models.splits import ContextSplit


class ShortConvolution(nn.Module):
    """Causal and for each channel by itself, followed by SiLU. It sees no earlier document."""

    def __init__(
        self, channels: int, size: int | None, bias: bool = False, is_sharded: bool = True
    ) -> None:
        """Without a `size` it changes nothing."""
        super().__init__()
        self.size, self.is_sharded = size, is_sharded
        self.context = ContextSplit()
        if size is None:
            return
        self.weight = nn.Parameter(torch.empty(channels, 1, size))
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None
        self.initial = {"weight": TruncatedNormal(size**-0.5), "bias": Constant(0.0)}
        self.roles = {"weight": Role("other")}
        self.shard_dims = {"weight": 0, "bias": 0} if is_sharded else {}

    def forward(
        self, x: Tensor, starts: Tensor, history: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the output, and the next call's `history`.

        x: [rows, length, channels].
        history: [rows, size - 1, channels], the inputs before these.
        """
        if self.size is None:
            return x, None
        (rows, length, channels), reach = x.shape, self.size - 1
        if history is None:
            history = x.new_zeros(rows, reach, channels)
        inputs = torch.cat([history, x], dim=1)
        documents = F.pad(starts.cumsum(1), (reach, 0))[..., None]  # [rows, reach + length, 1]

        taps = self._own(self.weight)[:, 0].T.to(x.dtype).contiguous()  # [size, channels]
        y = x * taps[reach]
        for offset in range(reach):
            earlier = slice(offset, offset + length)
            is_same_document = documents[:, earlier] == documents[:, reach:]
            y = y + (inputs[:, earlier] * taps[offset]).where(is_same_document, 0)
        if self.bias is not None:
            y = y + self._own(self.bias).to(x.dtype)
        return F.silu(y), inputs[:, length:].where(documents[:, length:] == documents[:, -1:], 0)

    def _own(self, parameter: Tensor) -> Tensor:
        weight = compute_weight(parameter)
        return self.context.group.own(weight) if self.is_sharded else weight
