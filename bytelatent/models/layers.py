"""The smallest parts. Each states how its parameters start, and leaves filling them to others."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.precision import to_compute_dtype
from bytelatent.models.config import ModelConfig
from bytelatent.models.initial_values import Constant, TruncatedNormal


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, std: float | None) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.initial = {"weight": TruncatedNormal(std or inputs**-0.5)}


class Embedding(nn.Module):
    def __init__(self, entries: int, dim: int, std: float | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(entries, dim))
        self.initial = {"weight": TruncatedNormal(std or dim**-0.5)}

    def forward(self, ids: Tensor) -> Tensor:
        return to_compute_dtype(F.embedding(ids, self.weight))


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(dim))
        self.initial = {"weight": Constant(1.0)}

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.eps)


class GatedFeedForward(nn.Module):
    """SwiGLU."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate = Linear(config.dim, config.ffn_width, config.init_base_std)
        self.up = Linear(config.dim, config.ffn_width, config.init_base_std)
        self.down = Linear(config.ffn_width, config.dim, config.init_base_std)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))
