"""Multi-head latent attention, as in DeepSeek-V2 (https://arxiv.org/abs/2405.04434)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.built_ins import LAYERS
from bytelatent.core.shards import compute_weight
from bytelatent.models.caches.cache import Cached
from bytelatent.models.config import ModelConfig
from bytelatent.models.layers import Linear, new_norm
from bytelatent.models.ops.kernels import Attend
from bytelatent.models.positions import Rotation


@LAYERS.register("latent_attention")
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
            self.query_latent = Linear(config, dim, mla.query_rank, bias, is_sharded=False)
            self.query_norm = new_norm(norms, mla.query_rank)
        self.query = Linear(config, mla.query_rank or dim, heads * self.head_width, False)
        self.key_value_latent = Linear(
            config, dim, mla.kv_rank + mla.rope_dim, bias, is_sharded=False
        )
        self.key_value_norm = new_norm(norms, mla.kv_rank)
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
        unfolding = compute_weight(self.key_value.weight).unflatten(0, (-1, sum(widths)))
        to_keys, to_values = unfolding.split(widths, 1)
        query = torch.cat([torch.einsum("rthk,hkl->rthl", query, to_keys), turning], -1)
        attended = attend(query, latents)[..., : self.mla.kv_rank]
        return torch.einsum("rthl,hvl->rthv", attended, to_values)
