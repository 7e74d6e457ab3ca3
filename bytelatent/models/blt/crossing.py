"""Cross-attention between bytes and patches.

A byte belongs to one patch and reads one, so neither direction needs a mask, and both cost a few
products for each byte. Patches are [rows, patches, vectors, dim]. The id `patches` means none.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.models.config import ModelConfig
from bytelatent.models.layers import Linear, new_norm
from bytelatent.models.splits import TensorSplit


class _Crossing(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        dim, self.head_width = config.dim, config.head_width
        self.groups = config.n_heads // config.kv_heads
        self.query_norm, self.key_norm = new_norm(config, dim), new_norm(config, dim)
        self.query = Linear(config, dim, config.n_heads * self.head_width, False)
        self.key = Linear(config, dim, config.kv_heads * self.head_width, False)
        self.value = Linear(config, dim, config.kv_heads * self.head_width, False)
        self.out = Linear(config, config.n_heads * self.head_width, dim, False, ends_branch=True)
        self.split = TensorSplit()

    def _heads(self, asking: Tensor, asked: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        asking, asked = map(self.split.enter, (self.query_norm(asking), self.key_norm(asked)))
        query, key, value = (
            x.unflatten(-1, (-1, self.head_width))
            for x in (self.query(asking), self.key(asked), self.value(asked))
        )
        if self.groups > 1:
            key, value = (x.repeat_interleave(self.groups, -2) for x in (key, value))
        return query, key, value

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        return (query.float() * key).sum(-1) * self.head_width**-0.5

    def _added_to(self, x: Tensor, attended: Tensor) -> Tensor:
        """The published model adds its residual twice."""
        return 2 * x + self.split.leave(self.out(attended.flatten(-2).to(x.dtype)))


class Pooling(_Crossing):
    """Each patch's largest values become queries, which attend to its bytes."""

    def __init__(self, config: ModelConfig, vectors: int) -> None:
        super().__init__(config)
        self.projection = Linear(config, config.dim, vectors * config.dim, False, is_sharded=False)

    def forward(self, x: Tensor, patch_ids: Tensor, patches: int) -> Tensor:
        slots = _Slots(patch_ids, patches)
        largest = self.split.stream.own(slots.largest(self.split.enter(x)), 1)
        queries = self.projection(largest).unflatten(-1, (-1, x.shape[-1]))
        query, key, value = self._heads(queries, x)
        scores = self._scores(
            slots.spread(query), key[:, :, None]
        )  # [rows, length, vectors, heads]
        has_patch = (patch_ids < patches)[..., None, None]
        shares = ((scores - slots.spread(slots.largest(scores.detach()))) * has_patch).exp()
        totals = slots.sum(shares).clamp(min=1)  # only an unused slot has less
        return self._added_to(
            queries, slots.sum(shares[..., None] * value[:, :, None]) / totals[..., None]
        )


class Reading(_Crossing):
    """Each byte attends to the vectors of one patch."""

    def forward(self, x: Tensor, patches: Tensor, read_ids: Tensor) -> Tensor:
        query, key, value = self._heads(x, patches)
        slots = _Slots(read_ids, key.shape[1])
        shares = self._scores(query[:, :, None], slots.spread(key)).softmax(2)
        return self._added_to(x, (shares[..., None] * slots.spread(value)).sum(2))


class _Slots:
    """Moves values between [rows, length, ...] and [rows, patches, ...]. No patch gives zeros."""

    def __init__(self, ids: Tensor, patches: int) -> None:
        self._shape, self._rows, self._width = ids.shape, len(ids), patches + 1
        firsts = torch.arange(len(ids), device=ids.device)[:, None] * self._width
        self._flat = (ids + firsts).flatten()

    def spread(self, x: Tensor) -> Tensor:
        padded = F.pad(x.flatten(2), (0, 0, 0, 1)).flatten(0, 1)
        return F.embedding(self._flat, padded).view(*self._shape, *x.shape[2:])

    def sum(self, x: Tensor) -> Tensor:
        return self._by_patch(
            self._zeros(x).index_add(0, self._flat, x.flatten(0, 1).flatten(1)), x
        )

    def largest(self, x: Tensor) -> Tensor:
        values = x.flatten(0, 1).flatten(1)
        index = self._flat[:, None].expand_as(values)
        return self._by_patch(
            self._zeros(x).scatter_reduce(0, index, values, "amax", include_self=False), x
        )

    def _zeros(self, x: Tensor) -> Tensor:
        return x.new_zeros(self._rows * self._width, x.shape[2:].numel())

    def _by_patch(self, flat: Tensor, x: Tensor) -> Tensor:
        return flat.view(self._rows, self._width, *x.shape[2:])[:, :-1]
