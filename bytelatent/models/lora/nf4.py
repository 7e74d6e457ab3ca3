"""Frozen matrices in torchao's 4-bit NormalFloat, as two plain tensors that shard like a weight."""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.errors import UserError
from bytelatent.core.precision import to_compute_dtype
from bytelatent.core.roles import Role
from bytelatent.core.shards import compute_weight
from bytelatent.models.ops.matmul import linear
from bytelatent.system.host import import_quietly

# The 16 values, to torchao's precision.
_LEVELS = [-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0]
_LEVELS += [0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.723, 1.0]


class Nf4Matrix(nn.Module):
    def __init__(self, shape: torch.Size, block_size: int, cut: int | None, role: Role) -> None:
        super().__init__()
        *rows, columns = shape
        codes = torch.empty(*rows, columns // 2, dtype=torch.uint8)
        self.codes = nn.Parameter(codes, requires_grad=False)
        self.scales = nn.Parameter(torch.empty(*rows, columns // block_size), requires_grad=False)
        self.roles = dict.fromkeys(("codes", "scales"), role)
        self.shard_dims = {} if cut is None else {"codes": cut, "scales": cut}

    def forward(self, x: Tensor, ends: Tensor | None) -> Tensor:
        codes, scales = compute_weight(self.codes), compute_weight(self.scales)
        return _Matmul.apply(to_compute_dtype(x), codes, scales, ends)


def quantize(weight: Tensor, block_size: int) -> dict[str, Tensor]:
    """A whole matrix, since its scales are quantized together."""
    if not import_quietly("torchao"):
        raise UserError("lora.quantize needs the torchao package. Install it.")
    from torchao.quantization import to_nf4

    scales_together = math.gcd(256, weight.numel() // block_size)
    packed = to_nf4(weight.flatten(0, -2).float().contiguous(), block_size, scales_together)
    scales = packed.dequantize_scalers(
        packed.quantized_scalers, packed.quantization_factor, scales_together
    )
    rows = weight.shape[:-1]
    return {"codes": packed.quantized_data.view(*rows, -1), "scales": scales.view(*rows, -1)}


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    # The compiler makes the table a constant of its graph.
    table_of = _pairs_of_levels if torch.compiler.is_compiling() else _cached_pairs_of_levels
    levels = F.embedding(codes.int(), table_of(scales.device, scales.dtype))
    return (levels.view(*scales.shape, -1) * scales[..., None]).flatten(-2)


def _pairs_of_levels(device: torch.device, dtype: torch.dtype) -> Tensor:
    """[256, 2]: the two values that each byte holds."""
    levels = torch.tensor(_LEVELS, dtype=dtype, device=device)
    return torch.stack([levels.repeat_interleave(16), levels.repeat(16)], dim=1)


# Copying the table to a GPU waits for the device, so it is done only once.
_cached_pairs_of_levels = cache(_pairs_of_levels)


class _Matmul(torch.autograd.Function):
    """Unpacks the matrix again in the backward pass, rather than keep it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, ends: Tensor | None) -> Tensor:
        ctx.save_for_backward(codes, scales, ends)
        return linear(x, dequantize(codes, scales).to(x.dtype), ends=ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        codes, scales, ends = ctx.saved_tensors
        weight = dequantize(codes, scales).to(gradient.dtype)
        return linear(gradient, weight.mT, ends=ends), None, None, None
