"""Context parallelism: a ring of Ulysses groups, either of which may be one rank."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bytelatent.core.built_ins import AXES
from bytelatent.core.groups import Group
from bytelatent.core.masks import MaskSpec
from bytelatent.models.config import ModelConfig
from bytelatent.models.decoder import Decoder
from bytelatent.models.ops import kernels
from bytelatent.models.splits import ContextSplit
from bytelatent.parallel.axes import Axis
from bytelatent.parallel.mesh import Mesh
from bytelatent.parallel.ring import Ring, places_of


@AXES.register("context")
class ContextAxis(Axis):
    @property
    def breaks_graphs(self) -> bool:
        return self.mesh.world.layout.ring > 1

    def split(self, model: Decoder, for_training: bool) -> None:
        context = ContextParallel(self.mesh)
        for module in model.modules():
            if isinstance(getattr(module, "context", None), ContextSplit):
                module.context = context  # type: ignore[assignment]


class ContextParallel(ContextSplit):
    def __init__(self, mesh: Mesh) -> None:
        self._ring, ulysses = mesh.ring_and_ulysses
        self.group, self._ulysses = Group.of(mesh.context), Group.of(ulysses)
        self._ring_size = self._ring.size()

    def own(self, x: Tensor) -> Tensor:
        return x[:, self.group.own(self._order(x.shape[1], x.device))]

    def whole(self, x: Tensor) -> Tensor:
        return self._in_order_of_row(self.group.gather(x, 1))

    def to_heads(self, x: Tensor) -> Tensor:
        return self._in_order_of_row(self.group.swap(x, split=2, join=1))

    def to_tokens(self, x: Tensor) -> Tensor:
        by_rank = x if self._ring_size == 1 else x[:, self._order(x.shape[1], x.device)]
        return self.group.swap(by_rank, split=1, join=2)

    def lower(self, spec: MaskSpec, scores: kernels.Scores, config: ModelConfig) -> kernels.Attend:
        scores = scores.of_own_heads(self._ulysses)
        if self._ring_size == 1:
            return _Ulysses(self._ulysses, kernels.lower(spec, scores, config))
        return _Ulysses(self._ulysses, Ring.lower(spec, scores, config, self._ring))

    def _in_order_of_row(self, by_rank: Tensor) -> Tensor:
        if self._ring_size == 1:
            return by_rank
        return by_rank[:, self._order(by_rank.shape[1], by_rank.device).argsort()]

    def _order(self, length: int, device: torch.device) -> Tensor:
        """A row's places, as the ranks hold them one after the other."""
        ranks = self._ring_size
        return torch.cat([places_of(rank, ranks, length, device) for rank in range(ranks)])


@dataclass(frozen=True)
class _Ulysses:
    """Trades all heads of some tokens for some heads of all tokens, attends, and trades back."""

    group: Group
    attend: kernels.Attend

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if (copies := self.group.size // math.gcd(self.group.size, key.shape[2])) > 1:
            key, value = (x.repeat_interleave(copies, dim=2) for x in (key, value))
        swapped = [self.group.swap(x, split=2, join=1) for x in (query, key, value)]
        return self.group.swap(self.attend(*swapped), split=1, join=2)
