"""Which rank does what."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered in the order of these axes, so those that talk most are neighbours."""

    pipeline: int = 1
    data: int = 1
    ring: int = 1
    ulysses: int = 1
    tensor: int = 1
    copies: int = 1
    """Of each stage's weights, over its data and context ranks. Each copy is sharded."""
    expert: int = 1
    """Neighbours among the data and context ranks, which share out each layer's experts."""

    @property
    def context(self) -> int:
        return self.ring * self.ulysses

    @property
    def shards(self) -> int:
        return self.data * self.context // self.copies

    @property
    def expert_shards(self) -> int:
        """Into which FSDP cuts each expert rank's experts further."""
        return max(1, self.shards // self.expert)

    @property
    def ranks_per_pass(self) -> int:
        """Those that share one stage's forward pass."""
        return self.context * self.tensor

    @property
    def shares_weights(self) -> bool:
        """Whether a data rank needs the other data ranks' weights in a forward pass."""
        return self.shards * self.expert > 1

    @property
    def splits_parameters(self) -> bool:
        """Whether a rank may hold only a part of one."""
        return self.shards * self.tensor * self.expert > 1

    @property
    def pieces(self) -> int:
        """A row's length must be a multiple of this."""
        return math.lcm(self.ranks_per_pass, 2 * self.ring if self.ring > 1 else 1)

    @property
    def ranks(self) -> int:
        return self.pipeline * self.data * self.ranks_per_pass

    def place_of(self, rank: int) -> tuple[int, int, int]:
        """Its pipeline rank, its data rank, and its number among those that share a pass."""
        outer, within = divmod(rank, self.ranks_per_pass)
        return *divmod(outer, self.data), within

    def __str__(self) -> str:
        sizes = {
            "PP": self.pipeline,
            "copies": self.copies,
            "FSDP": self.shards,
            "TP": self.tensor,
        }
        text = " x ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
        if self.context > 1:
            text += f", with CP {self.context} (ring {self.ring} x Ulysses {self.ulysses})"
        if self.expert > 1:
            text += f", with EP {self.expert}"
        return text or "one device"
