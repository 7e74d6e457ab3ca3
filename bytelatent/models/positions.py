"""RoPE and ALiBi. Dimension i rotates with i + width/2, as in Hugging Face's models."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bytelatent.core.transfers import to_device
from bytelatent.models.config import ModelConfig
from bytelatent.models.rope_config import LinearScaling, Llama3Scaling, LongRopeScaling, YarnScaling


class Rotation(NamedTuple):
    """The angles of one batch, [rows, length, 1, rotary width / 2], in fp32."""

    cos: Tensor
    sin: Tensor

    def apply(self, x: Tensor) -> Tensor:
        """Rotates the leading dimensions of each head of [rows, length, heads, head width]."""
        pairs = self.cos.shape[-1]
        first, second, still = x.float().tensor_split((pairs, 2 * pairs), dim=-1)
        parts = (first * self.cos - second * self.sin, second * self.cos + first * self.sin, still)
        return torch.cat(parts if still.shape[-1] else parts[:2], dim=-1).to(x.dtype)


def rotation(config: ModelConfig, positions: Tensor) -> Rotation | None:
    """Computed for each batch: it costs little, and leaves no buffer to fill, cast or outgrow."""
    if config.positions != "rope":
        return None
    angles = positions[:, :, None, None].float() * _frequencies(config, positions)
    amplitude = config.rope_scaling.amplitude if config.rope_scaling else 1.0
    return Rotation(angles.cos() * amplitude, angles.sin() * amplitude)


def _frequencies(config: ModelConfig, positions: Tensor) -> Tensor:
    """Radians per token: [pairs], or [rows, 1, 1, pairs] where they depend on a row's length."""
    width, theta = config.rotary_width, config.rope_theta
    pairs = torch.arange(width // 2, device=positions.device, dtype=torch.float32)
    plain = 1.0 / theta ** (2 * pairs / width)
    if config.rope_frequency_share < 1:
        plain = plain * (pairs < config.rope_frequency_share * width // 2)
    match scaling := config.rope_scaling:
        case None:
            return plain
        case LinearScaling():
            return plain / scaling.factor
        case LongRopeScaling():
            factors = torch.tensor([scaling.short_factor, scaling.long_factor], dtype=plain.dtype)
            short, long = to_device(factors, plain.device)
            is_long = positions.amax(1) >= scaling.original_max_position_embeddings
            return plain / torch.where(is_long.view(-1, 1, 1, 1), long, short)
        case Llama3Scaling():
            turns = plain * scaling.original_max_position_embeddings / math.tau
            slowed = 1 - _ramp(turns, scaling.low_freq_factor, scaling.high_freq_factor)
        case YarnScaling():
            most_turns = scaling.original_max_position_embeddings / math.tau
            first, last = (
                width / 2 * math.log(most_turns / turns, theta)
                for turns in (scaling.beta_fast, scaling.beta_slow)
            )
            if scaling.truncate:
                first, last = math.floor(first), math.ceil(last)
            slowed = _ramp(pairs, max(first, 0), min(last, width - 1))
    return plain.lerp(plain / scaling.factor, slowed)


def _ramp(x: Tensor, start: float, stop: float) -> Tensor:
    return ((x - start) / (stop - start or 1e-3)).clamp(0, 1)


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """[heads]. Those beyond a power of two take slopes that lie between the others'."""
    regular = 2 ** (heads.bit_length() - 1)
    steps = torch.arange(1, heads + 1, device=device)
    return 2.0 ** (-8 / regular * torch.where(steps <= regular, steps, steps - regular - 0.5))
