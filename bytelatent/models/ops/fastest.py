"""Finds the fastest attention kernel for a mask, by timing them."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from bytelatent.core.masks import MaskSpec
from bytelatent.models.config import AttentionBackend, ModelConfig
from bytelatent.models.ops import kernels
from bytelatent.models.ops.kernel_trial import milliseconds

logger = logging.getLogger(__name__)

_TIMINGS = 5
_MOST_DISAGREEMENT = 0.05
# A rival has to take less than this share of the time, so that noise decides no close race.
_CLEAR_WIN = 0.9


def choose_kernel(seconds: Mapping[AttentionBackend, float]) -> AttentionBackend:
    """From kernels in the order of preference: the first, unless a later one is clearly faster."""
    chosen, *rivals = seconds
    for rival in rivals:
        if seconds[rival] < _CLEAR_WIN * seconds[chosen]:
            chosen = rival
    return chosen


def time_kernels(
    config: ModelConfig, mask: MaskSpec, dtype: torch.dtype, names: Sequence[AttentionBackend]
) -> dict[AttentionBackend, float]:
    """Seconds for a forward and a backward pass, in the order of `names`.

    A kernel that fails is left out. The first that runs is the standard of what is right, and a
    later one whose gradients differ from it is left out too.
    """
    device = mask.positions.device
    generator = torch.Generator(device).manual_seed(0)
    inputs = []  # query, key and value: [rows, length, heads, head width]
    for heads in (config.n_heads, config.kv_heads, config.kv_heads):
        shape = (*mask.positions.shape, heads, config.head_width)
        values = torch.randn(shape, generator=generator, device=device, dtype=dtype)
        inputs.append(values.requires_grad_())
    scores = kernels.Scores.of(config, device, training=False)

    def gradients(attend: kernels.Attend) -> tuple[Tensor, ...]:
        output = attend(*inputs)
        return torch.autograd.grad(output, inputs, output.detach())

    seconds: dict[AttentionBackend, float] = {}
    expected = None
    for name in names:
        try:
            attend = kernels.lower(mask, scores, config.model_copy(update={"attn_impl": name}))
            found = torch.cat([each.flatten() for each in gradients(attend)]).float()
        except Exception as error:  # a kernel may lack this GPU, this shape, or its library
            logger.debug("%s cannot attend here: %s", name, error)
            continue
        if expected is None:
            expected = found
        elif not (found - expected).norm() <= _MOST_DISAGREEMENT * expected.norm():
            logger.debug("The gradients of %s differ from those of %s.", name, next(iter(seconds)))
            continue
        seconds[name] = _least_seconds(partial(gradients, attend), device)
    return seconds


def _least_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Of several runs, since whatever else the machine does can only add to a run's time."""
    if device.type != "cuda":
        return min(_host_seconds(work) for _ in range(_TIMINGS))
    return milliseconds(work, _TIMINGS) / 1000


def _host_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
