"""The smallest parts.

Each states how its parameters start (`initial`), what they are for (`roles`) and along which
dimension tensor parallelism cuts them (`shard_dims`), and leaves acting on that to others.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.groups import ALONE, Group
from bytelatent.core.precision import to_compute_dtype
from bytelatent.core.roles import Role
from bytelatent.core.shards import compute_weight
from bytelatent.models.config import ModelConfig
from bytelatent.models.initial_values import Constant, TruncatedNormal
from bytelatent.models.ops.matmul import bias_of_each_row, linear
from bytelatent.models.splits import TensorSplit


def _squared_relu(x: Tensor) -> Tensor:
    """From Primer (https://arxiv.org/abs/2109.08668)."""
    # Autocast would compute `square` in fp32.
    positive = F.relu(x)
    return positive * positive


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": _squared_relu,
}


class Linear(nn.Module):
    """A matrix, or a `stack` of so many, each for some of the tokens."""

    def __init__(
        self,
        config: ModelConfig,
        inputs: int,
        outputs: int,
        bias: bool,
        *,
        ends_branch: bool = False,
        is_sharded: bool = True,
        stack: int | None = None,
    ) -> None:
        super().__init__()
        self.shape = torch.Size([stack, outputs, inputs] if stack else [outputs, inputs])
        self.weight = nn.Parameter(torch.empty(self.shape))
        self.bias = nn.Parameter(torch.empty(self.shape[:-1])) if bias else None
        std = config.init_base_std or inputs**-0.5
        if ends_branch and config.init_depth_scaled:
            std /= (2 * config.n_layers) ** 0.5
        self.initial = {"weight": TruncatedNormal(std), "bias": Constant(0.0)}
        if ends_branch and config.init_zero_outputs:
            self.initial["weight"] = Constant(0.0)
        self.roles = {"weight": Role("hidden", is_stack=bool(stack))}
        self.roles["bias"] = Role("vector", is_stack=bool(stack))
        # A branch's last matrix is split along its inputs, and the others along their outputs.
        shard_dims = {"weight": -1} if ends_branch else {"weight": -2, "bias": -1}
        self.shard_dims = shard_dims if is_sharded else {}
        self.matmul: Callable[..., Tensor] = linear
        self.adapter: nn.Module | None = None
        self.quantized: nn.Module | None = None
        """Takes the place of `weight`."""

    def forward(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        """A stack's matrices take their rows in turn, each up to its entry in `ends`."""
        bias, inputs = compute_weight(self.bias), self.shape[-1]
        if bias is not None and x.shape[-1] < inputs:  # the ranks' outputs add up
            bias = bias * (x.shape[-1] / inputs)
        if bias is not None and ends is not None:
            bias = bias_of_each_row(bias, ends, x.shape[0])
        if self.quantized is None:
            y = self.matmul(x, compute_weight(self.weight), bias, ends)
        else:
            y = self.quantized(x, ends)
            y = y if bias is None else y + bias.to(y.dtype)
        return y if self.adapter is None else y + self.adapter(x, ends)


class OutputLayer(Linear):
    """The weight of an untied head."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__(config, config.dim, vocab_size, bias=False)
        self.roles = {"weight": Role("readout")}
        if config.mup_base_dim:  # It starts as 1 / width, or its updates would grow with that.
            self.initial["weight"] = TruncatedNormal(config.mup_base_dim**0.5 / config.dim)
        if config.init_head_std:
            self.initial["weight"] = TruncatedNormal(config.init_head_std)

    def forward(
        self, x: Tensor, ends: Tensor | None = None, *, read: Callable[[Tensor], Any] | None = None
    ) -> Any:
        """With `read`, returns `read(x)` in place of the logits. FSDP has a module's weight whole
        only while that module is called, so this is how the chunked head gets to use it."""
        return super().forward(x, ends) if read is None else read(x)


class Score(nn.Module):
    """One number for each token, which starts at zero."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(1, config.dim))
        self.initial = {"weight": Constant(0.0)}
        self.roles = {"weight": Role("readout")}

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, compute_weight(self.weight))


def embedding_start(config: ModelConfig) -> TruncatedNormal:
    std = config.init_embedding_std or config.init_base_std
    return TruncatedNormal(std or (config.mup_base_dim or config.dim) ** -0.5)


class Embedding(nn.Module):
    def __init__(self, config: ModelConfig, entries: int, is_sharded: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(entries, config.dim))
        self.initial: dict[str, Constant | TruncatedNormal] = {"weight": embedding_start(config)}
        self.roles = {"weight": Role("embedding")}
        self.shard_dims = {"weight": 0} if is_sharded else {}

    def forward(self, ids: Tensor, holders: Group = ALONE) -> Tensor:
        """Entries that another of the `holders` has come out as zeros."""
        table = compute_weight(self.weight)
        if holders.size == 1:
            return to_compute_dtype(F.embedding(ids, table))
        ids = ids - holders.span(len(self.weight)).start
        is_here = (ids >= 0) & (ids < len(table))
        return to_compute_dtype(F.embedding(ids * is_here, table)) * is_here[..., None]


def _without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """A GPU's norms sum in fp32 by themselves. Autocast would first copy the input to fp32."""
    return torch.autocast("cuda", enabled=False) if x.is_cuda else nullcontext()


class Norm(nn.Module):
    """RMSNorm, or LayerNorm, which alone has a bias."""

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.eps, self.has_offset = config.norm_eps, config.norm_offset
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width)) if config.norm == "layer" else None
        self.initial = {"weight": Constant(0.0 if self.has_offset else 1.0), "bias": Constant(0.0)}

    def forward(self, x: Tensor) -> Tensor:
        gain = self.gain(x.dtype)
        with _without_autocast(x):
            return self._normalize(x.to(gain.dtype), gain).to(x.dtype)

    def gain(self, dtype: torch.dtype) -> Tensor:
        """What multiplies a normalised input of that precision."""
        gain = compute_weight(self.weight).to(dtype)
        # In fp32, or adding 1 would round a small weight away.
        return gain.float() + 1 if self.has_offset else gain

    def _normalize(self, x: Tensor, gain: Tensor) -> Tensor:
        if self.bias is None:
            return F.rms_norm(x, gain.shape, gain, self.eps)
        return F.layer_norm(x, gain.shape, gain, compute_weight(self.bias).to(x.dtype), self.eps)


class BareNorm(nn.Module):
    """RMSNorm without a gain."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.eps = config.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        with _without_autocast(x):
            return F.rms_norm(x, x.shape[-1:], eps=self.eps).to(x.dtype)


class ProjectionNorm(nn.Module):
    """RMSNorm over all heads of [..., heads, head width], of which a rank may have only some."""

    def __init__(self, config: ModelConfig, heads: int) -> None:
        super().__init__()
        self.eps, self.split = config.norm_eps, TensorSplit()
        self.weight = nn.Parameter(torch.empty(heads * config.head_width))
        self.initial, self.shard_dims = {"weight": Constant(1.0)}, {"weight": 0}

    def forward(self, x: Tensor) -> Tensor:
        group, precise = self.split.group, x.float()
        square = group.sum(precise.square().mean((-2, -1), keepdim=True)) / group.size
        gain = compute_weight(self.weight).view(x.shape[-2:])
        return (precise * (square + self.eps).rsqrt() * gain).to(x.dtype)


def new_norm(config: ModelConfig, width: int) -> nn.Module:
    return Norm(config, width) if config.norm_gains else BareNorm(config)


def optional_norm(config: ModelConfig, width: int, is_wanted: bool) -> nn.Module:
    return new_norm(config, width) if is_wanted else nn.Identity()
