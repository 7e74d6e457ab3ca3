"""Random draws that can be repeated."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_LOW_BITS = 2**32 - 1


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the device's generator, and afterwards puts it back as it was."""
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


def uniform(keys: Tensor, count: int) -> Tensor:
    """[...] integers -> [..., count] numbers between 0 and 1 that depend on nothing but their key,
    and so are the same on every rank and in a recomputation."""
    mixed = _scramble(_scramble(keys) ^ (keys >> 32))[..., None]
    bits = _scramble(mixed + _scramble(torch.arange(count, device=keys.device)))
    return ((bits >> 9) + 0.5) / 2**23


def _scramble(x: Tensor) -> Tensor:
    """A hash of the low 32 bits, whose products fit in an int64."""
    x = x & _LOW_BITS
    for _ in range(2):
        x = ((x >> 16) ^ x) * 0x45D9F3B & _LOW_BITS
    return (x >> 16) ^ x
