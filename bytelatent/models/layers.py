"""The smallest parts. Each states how its parameters start (`initial`) and along which dimension
tensor parallelism cuts them (`cuts`), and leaves doing so to others."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.groups import ALONE, Group
from bytelatent.core.precision import to_compute_dtype
from bytelatent.core.shards import working_copy
from bytelatent.models.config import ModelConfig
from bytelatent.models.initial_values import Constant, TruncatedNormal
from bytelatent.models.matmul import linear

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class Linear(nn.Linear):
    def __init__(
        self, config: ModelConfig, inputs: int, outputs: int, bias: bool, ends_branch: bool = False
    ) -> None:
        super().__init__(inputs, outputs, bias)
        std = config.init_base_std or inputs**-0.5
        if ends_branch and config.init_depth_scaled:
            std /= (2 * config.n_layers) ** 0.5
        self.initial = {"weight": TruncatedNormal(std), "bias": Constant(0.0)}
        self.cuts = {"weight": 1} if ends_branch else {"weight": 0, "bias": 0}
        self.adapter: nn.Module | None = None
        self.quantized: nn.Module | None = None
        """Takes the place of `weight`."""

    def forward(self, x: Tensor) -> Tensor:
        bias = working_copy(self.bias)
        if bias is not None and x.shape[-1] < self.in_features:  # the ranks' outputs add up
            bias = bias * (x.shape[-1] / self.in_features)
        if self.quantized is None:
            y = linear(x, working_copy(self.weight), bias)
        else:
            y = self.quantized(x)
            y = y if bias is None else y + bias.to(y.dtype)
        return y if self.adapter is None else y + self.adapter(x)


class Score(nn.Module):
    """The weight of a value head."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(1, config.dim))
        self.initial = {"weight": Constant(0.0)}


class Embedding(nn.Module):
    def __init__(self, config: ModelConfig, entries: int, is_cut: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(entries, config.dim))
        self.initial = {"weight": TruncatedNormal(config.init_base_std or config.dim**-0.5)}
        self.cuts = {"weight": 0} if is_cut else {}

    def forward(self, ids: Tensor, holders: Group = ALONE) -> Tensor:
        """Entries that another of the `holders` has come out as zeros."""
        table = working_copy(self.weight)
        if holders.size == 1:
            return to_compute_dtype(F.embedding(ids, table))
        ids = ids - holders.span(len(self.weight)).start
        is_here = (ids >= 0) & (ids < len(table))
        return to_compute_dtype(F.embedding(ids * is_here, table)) * is_here[..., None]


class Norm(nn.Module):
    """RMSNorm, or LayerNorm, which alone has a bias."""

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.eps, self.has_offset = config.norm_eps, config.norm_offset
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width)) if config.norm == "layer" else None
        self.initial = {"weight": Constant(0.0 if self.has_offset else 1.0), "bias": Constant(0.0)}

    def forward(self, x: Tensor) -> Tensor:
        gain = working_copy(self.weight).to(x.dtype)
        if self.has_offset:  # in fp32, or adding 1 would round a small weight away
            return self._normalize(x.float(), gain.float() + 1).to(x.dtype)
        return self._normalize(x, gain).to(x.dtype)

    def _normalize(self, x: Tensor, gain: Tensor) -> Tensor:
        if self.bias is None:
            return F.rms_norm(x, gain.shape, gain, self.eps)
        return F.layer_norm(x, gain.shape, gain, working_copy(self.bias).to(x.dtype), self.eps)


def optional_norm(config: ModelConfig, width: int, is_wanted: bool) -> nn.Module:
    return Norm(config, width) if is_wanted else nn.Identity()


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        dim, width, bias = config.dim, config.ffn_width, config.ffn_bias
        self.activation = _ACTIVATIONS[config.activation]
        self.gate = Linear(config, dim, width, bias) if config.ffn_gated else None
        self.up = Linear(config, dim, width, bias)
        self.down = Linear(config, width, dim, bias, ends_branch=True)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))
