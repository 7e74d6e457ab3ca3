"""Attention."""

import torch
from torch import Tensor, nn

from bytelatent.core.built_ins import register_part
from bytelatent.core.shards import compute_weight
from bytelatent.models.config import ModelConfig
from bytelatent.models.initial_values import Constant
from bytelatent.models.layers import BareNorm, Linear, ProjectionNorm, optional_norm
from bytelatent.models.ops.fused.fusion import Fusion
from bytelatent.models.ops.fused.projections import can_join, joined
from bytelatent.models.ops.kernels import Attend
from bytelatent.models.positions import Rotation

KeysAndValues = tuple[Tensor, Tensor]


@register_part("attention")
class Attention(nn.Module):
    """Attention with grouped queries (https://arxiv.org/abs/2305.13245).

    `register_part` makes a subclass available to configs.
    """

    parallel_axes = ("pipeline", "context", "expert")
    """Of a subclass. The ranks of tensor parallelism would not know how to cut its own tensors."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        dim, head = config.dim, config.head_width

        def norm_of(heads: int) -> nn.Module:
            if config.qk_norm == "projection":
                return ProjectionNorm(config, heads)
            return optional_norm(config, head, config.qk_norm == "head")

        self.head_width = head
        self.query = Linear(config, dim, config.n_heads * head, config.qkv_bias)
        self.query_norm = norm_of(config.n_heads)
        if not config.borrows_keys(layer):
            self.key = Linear(config, dim, config.kv_heads * head, config.qkv_bias)
            self.key_norm = norm_of(config.kv_heads)
            value = Linear(config, dim, config.kv_heads * head, config.qkv_bias)
            self.value = None if config.values_from_keys else value
            self.value_norm = BareNorm(config) if config.value_norm else nn.Identity()
        self._has_sinks, self._has_gate = config.attention_sinks, config.attention_gate
        if self._has_sinks:
            self.sinks = Sinks(config)
        if self._has_gate:  # https://arxiv.org/abs/2505.06708
            self.output_gate = Linear(config, dim, config.n_heads * head, config.qkv_bias)
        self.out = Linear(
            config, config.n_heads * head, dim, config.attention_out_bias, ends_branch=True
        )
        self.fusion = Fusion()
        self._queries_per_key = config.n_heads // config.kv_heads
        self._only_rotates = config.rotary_width == head and not (
            config.qk_norm or config.value_norm
        )

    def forward(
        self, x: Tensor, rotation: Rotation | None, attend: Attend, borrowed: KeysAndValues | None
    ) -> tuple[Tensor, KeysAndValues]:
        """[rows, length, dim] -> the same. `attend` brings the mask, the kernel and any cache."""
        if borrowed is not None:
            query = _placed(self.query_norm(self._heads(self.query(x))), rotation)
            key, value = borrowed
        elif self.fusion.joins_projections and can_join(x, (self.query, self.key, self.value)):
            query, key, value = self._from_one_matmul(x, rotation)
        else:
            query, key = self._heads(self.query(x)), self._heads(self.key(x))
            value = key if self.value is None else self._heads(self.value(x))
            query, key, value = self._normed_and_placed(query, key, value, rotation)
        attended = attend(query, key, value)
        if self._has_sinks:
            attended = self.sinks(attended).to(value.dtype)
        attended = attended.flatten(2)
        if self._has_gate:
            attended = attended * self.output_gate(x).sigmoid()
        return self.out(attended), (key, value)

    def _heads(self, projected: Tensor) -> Tensor:
        return projected.unflatten(-1, (-1, self.head_width))

    def _normed_and_placed(
        self, query: Tensor, key: Tensor, value: Tensor, rotation: Rotation | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        query = _placed(self.query_norm(query), rotation)
        key = _placed(self.key_norm(key), rotation)
        return query, key, self.value_norm(value)

    def _from_one_matmul(
        self, x: Tensor, rotation: Rotation | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        assert self.value is not None
        qkv = joined(x, (self.query, self.key, self.value))
        # Tensor parallelism leaves a rank only some of the heads, but always whole groups.
        kv_heads = qkv.shape[-1] // (self.head_width * (self._queries_per_key + 2))
        query_heads = kv_heads * self._queries_per_key
        kernel = self.fusion.split_and_rotate
        if kernel is not None and rotation is not None and self._only_rotates:
            return kernel(qkv, rotation.cos, rotation.sin, query_heads)
        query, key, value = self._heads(qkv).split([query_heads, kv_heads, kv_heads], dim=2)
        return self._normed_and_placed(query, key, value, rotation)


class Sinks(nn.Module):
    """One more score in each head's softmax, by which a query can attend to nothing
    (https://arxiv.org/abs/2508.10925)."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.scores = nn.Parameter(torch.empty(config.n_heads))
        self.initial, self.shard_dims = {"scores": Constant(0.0)}, {"scores": 0}

    def forward(self, attended: Tensor) -> Tensor:
        """[rows, length, heads, width + 1], as `with_log_totals` makes it -> without that one."""
        output, log_totals = attended[..., :-1], attended[..., -1:]
        return output * torch.sigmoid(log_totals - compute_weight(self.scores)[:, None])


def _placed(heads: Tensor, rotation: Rotation | None) -> Tensor:
    return heads if rotation is None else rotation.apply(heads)
