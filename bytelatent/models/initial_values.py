"""Initial weights, as a function of the seed, a parameter's name and a place in it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bytelatent.core.seeds import derive_seed
from bytelatent.core.shards import Region, WeightSource

_BLOCK_ELEMENTS = 2**18


@dataclass(frozen=True)
class Constant:
    value: float

    def rows(self, seed: int, shape: torch.Size, start: int, stop: int) -> Tensor:
        return torch.full((stop - start, *shape[1:]), self.value)


@dataclass(frozen=True)
class TruncatedNormal:
    """A normal distribution cut at three deviations."""

    std: float

    def rows(self, seed: int, shape: torch.Size, start: int, stop: int) -> Tensor:
        # Each block of rows has its own stream, so a shard draws only the blocks that it overlaps.
        block_rows = max(1, _BLOCK_ELEMENTS // shape[1:].numel())
        blocks = [
            np.random.default_rng([seed, first // block_rows]).random(
                (min(block_rows, shape[0] - first), *shape[1:]), np.float32
            )
            for first in range(start - start % block_rows, stop, block_rows)
        ]
        uniform = torch.from_numpy(np.concatenate(blocks))[start % block_rows :][: stop - start]
        within_cut = uniform.mul_(2).sub_(1).mul_(math.erf(3 / math.sqrt(2)))
        return within_cut.erfinv_().mul_(self.std * math.sqrt(2))


@dataclass(frozen=True)
class FromUniform:
    """A function of numbers that are uniform between two bounds. It suits small tensors."""

    low: float
    high: float
    function: Callable[[Tensor], Tensor]

    def rows(self, seed: int, shape: torch.Size, start: int, stop: int) -> Tensor:
        uniform = np.random.default_rng(seed).uniform(self.low, self.high, shape)
        return self.function(torch.from_numpy(uniform)).float()[start:stop]


def initial_values(model: nn.Module, seed: int) -> WeightSource:
    """Draws from the distributions that each module lists in its `initial` dictionary."""

    def region_of(name: str, region: Region) -> Tensor:
        owner, _, parameter = name.rpartition(".")
        module: Any = model.get_submodule(owner)
        rule, shape = module.initial[parameter], getattr(module, parameter).shape
        seed_name = rule.seed_name(name) if hasattr(rule, "seed_name") else name
        own_seed = derive_seed(seed, "init", seed_name)
        if not region:  # a single number
            return rule.rows(own_seed, shape, 0, 1)
        rows = rule.rows(own_seed, shape, region[0].start, region[0].stop)
        return rows[(slice(None), *region[1:])]

    return region_of
