"""Grouped-query attention, and multi-head latent attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.built_ins import register_part
from bytelatent.core.shards import working_copy
from bytelatent.models.cache import Cached
from bytelatent.models.config import ModelConfig
from bytelatent.models.fused.fusion import Fusion
from bytelatent.models.fused.projections import can_join, joined
from bytelatent.models.kernels import Attend
from bytelatent.models.layers import BareNorm, Linear, Norm, ProjectionNorm, optional_norm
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
        return self.out(attend(query, key, value).flatten(2)), (key, value)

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


def _placed(heads: Tensor, rotation: Rotation | None) -> Tensor:
    return heads if rotation is None else rotation.apply(heads)


class LatentAttention(nn.Module):
    """All heads' keys and values unfold from one latent. The keys share their rotary part."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        mla, dim, heads, bias = config.mla, config.dim, config.n_heads, config.qkv_bias
        assert mla is not None
        self.mla, self.head_width = mla, config.head_width
        self.still_width = config.head_width - mla.rope_dim
        norms = config.model_copy(update={"norm_eps": mla.norm_eps})
        if mla.query_rank:
            self.query_latent = Linear(config, dim, mla.query_rank, bias, is_cut=False)
            self.query_norm = Norm(norms, mla.query_rank)
        self.query = Linear(config, mla.query_rank or dim, heads * self.head_width, False)
        self.key_value_latent = Linear(config, dim, mla.kv_rank + mla.rope_dim, bias, is_cut=False)
        self.key_value_norm = Norm(norms, mla.kv_rank)
        unfolded = heads * (self.still_width + mla.value_dim)
        self.key_value = Linear(config, mla.kv_rank, unfolded, False)
        self.out = Linear(
            config, heads * mla.value_dim, dim, config.attention_out_bias, ends_branch=True
        )

    def forward(
        self, x: Tensor, rotation: Rotation, attend: Attend, borrowed: None
    ) -> tuple[Tensor, None]:
        mla = self.mla

        def placed(y: Tensor) -> Tensor:
            is_paired = mla.rope_interleaved
            return rotation.apply(torch.cat([y[..., ::2], y[..., 1::2]], -1) if is_paired else y)

        query = self.query(self.query_norm(self.query_latent(x)) if mla.query_rank else x)
        query, turning = query.unflatten(-1, (-1, self.head_width)).split(
            [self.still_width, mla.rope_dim], -1
        )
        latent, shared = self.key_value_latent(x)[:, :, None].split([mla.kv_rank, mla.rope_dim], -1)
        turning, latent, shared = placed(turning), self.key_value_norm(latent), placed(shared)
        if isinstance(attend, Cached):
            latents = torch.cat([latent, shared], -1)
            if not attend.is_new:
                return self.out(self._folded(attend, query, turning, latents).flatten(2)), None
            attend = attend.store_only(latents)  # a prompt costs a third as much unfolded
        return self.out(self._unfolded(attend, query, turning, latent, shared).flatten(2)), None

    def _unfolded(
        self, attend: Attend, query: Tensor, turning: Tensor, latent: Tensor, shared: Tensor
    ) -> Tensor:
        widths = [self.still_width, self.mla.value_dim]
        key, value = (
            self.key_value(latent[:, :, 0]).unflatten(-1, (-1, sum(widths))).split(widths, -1)
        )
        parts = (
            torch.cat([query, turning], -1),
            torch.cat([key, shared.expand_as(turning)], -1),
            value,
        )
        width = max(self.head_width, widths[1])  # fused kernels want one width
        return attend(*(F.pad(x, (0, width - x.shape[-1])) for x in parts))[..., : widths[1]]

    def _folded(self, attend: Cached, query: Tensor, turning: Tensor, latents: Tensor) -> Tensor:
        """The same, with `key_value` moved to the queries and outputs, so no latent is unfolded."""
        widths = [self.still_width, self.mla.value_dim]
        unfolding = working_copy(self.key_value.weight).unflatten(0, (-1, sum(widths)))
        to_keys, to_values = unfolding.split(widths, 1)
        query = torch.cat([torch.einsum("rthk,hkl->rthl", query, to_keys), turning], -1)
        attended = attend(query, latents)[..., : self.mla.kv_rank]
        return torch.einsum("rthl,hvl->rthv", attended, to_values)
