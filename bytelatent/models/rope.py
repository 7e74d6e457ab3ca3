"""Rotary positions. Dimension i pairs with i + width/2, as in Hugging Face's models."""

from typing import NamedTuple

import torch
from torch import Tensor

from bytelatent.models.config import ModelConfig


class Rotation(NamedTuple):
    """The angles of one batch, [rows, length, 1, head width / 2], in fp32."""

    cos: Tensor
    sin: Tensor

    def apply(self, x: Tensor) -> Tensor:
        """Rotates [rows, length, heads, head width]."""
        first, second = x.float().chunk(2, dim=-1)
        halves = (first * self.cos - second * self.sin, second * self.cos + first * self.sin)
        return torch.cat(halves, dim=-1).to(x.dtype)


def rotation(config: ModelConfig, positions: Tensor) -> Rotation:
    """Computed for each batch: it costs little, and leaves no buffer to fill, cast or outgrow."""
    pairs = torch.arange(0, config.head_width, 2, device=positions.device, dtype=torch.float32)
    frequencies = 1.0 / config.rope_theta ** (pairs / config.head_width)
    angles = positions[:, :, None, None].float() * frequencies
    return Rotation(angles.cos(), angles.sin())
