"""Finds the fastest attention kernel for a mask, by timing them."""

import logging
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from bytelatent.core.masks import MaskSpec
from bytelatent.models import kernels
from bytelatent.models.config import AttentionBackend, ModelConfig

logger = logging.getLogger(__name__)

_TIMINGS = 5
_MOST_DISAGREEMENT = 0.05


def time_kernels(
    config: ModelConfig, mask: MaskSpec, dtype: torch.dtype, names: Sequence[AttentionBackend]
) -> dict[AttentionBackend, float]:
    """Seconds for a forward and a backward pass. The first is the standard of what is right, and
    any other that fails or disagrees is left out."""
    device, seconds = mask.positions.device, dict[AttentionBackend, float]()
    generator = torch.Generator(device).manual_seed(0)
    shapes = [
        (*mask.positions.shape, n, config.head_width)
        for n in (config.n_heads, *[config.kv_heads] * 2)
    ]
    inputs = [
        torch.randn(s, generator=generator, device=device, dtype=dtype).requires_grad_()
        for s in shapes
    ]
    scores, expected = kernels.Scores.of(config, device, training=False), None

    def gradients(attend: kernels.Attend) -> Tensor:
        output = attend(*inputs)
        found = torch.autograd.grad(output, inputs, output.detach())
        return torch.cat([each.flatten() for each in found])

    for name in names:
        try:
            attend = kernels.lower(mask, scores, config.model_copy(update={"attn_impl": name}))
            found = gradients(attend).float()
        except Exception as error:  # a kernel may lack this GPU, this shape, or its library
            logger.debug("%s cannot attend here: %s", name, error)
            continue
        expected = found if expected is None else expected
        if (found - expected).norm() <= _MOST_DISAGREEMENT * expected.norm():
            start = time.perf_counter()
            [gradients(attend) for _ in range(_TIMINGS)][-1][0].item()
            seconds[name] = (time.perf_counter() - start) / _TIMINGS
    return seconds
