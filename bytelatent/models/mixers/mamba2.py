"""Mamba-2 (https://arxiv.org/abs/2405.21060).

The names are those of its dual form, as attention: the paper's C is the query, B the key, x the
value, z the gate, dt the step, and D the skip.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.built_ins import register_part
from bytelatent.core.shards import compute_weight
from bytelatent.models.config import ModelConfig
from bytelatent.models.initial_values import Constant
from bytelatent.models.layers import Linear
from bytelatent.models.mixers.config import Mamba2Options
from bytelatent.models.mixers.convolution import ShortConvolution
from bytelatent.models.mixers.forgetting import Forgetting, one_for_each_head
from bytelatent.models.mixers.mixer import ALL_AXES, Mixer
from bytelatent.models.ops.state_space import state_space_scan
from bytelatent.models.splits import TensorSplit


@register_part("mamba2")
class Mamba2(Mixer):
    """Each head keeps a decaying sum of its values, filed under their keys."""

    parallel_axes = ALL_AXES
    splits_heads = True

    def __init__(self, config: ModelConfig, layer: int, **options: Any) -> None:
        super().__init__(config, layer)
        self.settings = settings = Mamba2Options(**options).sized_for(config)
        heads, self.head_dim, self.state_dim = settings.sizes
        dim, values, bias = config.dim, settings.inner_width, settings.projection_bias
        keys, conv = settings.n_groups * self.state_dim, (settings.conv_size, settings.conv_bias)
        self.has_groups = settings.n_groups > 1  # A lone group is copied to every rank.

        self.query = Linear(config, dim, keys, bias, is_sharded=self.has_groups)
        self.key = Linear(config, dim, keys, bias, is_sharded=self.has_groups)
        self.value = Linear(config, dim, values, bias)
        self.query_conv = ShortConvolution(keys, *conv, is_sharded=self.has_groups)
        self.key_conv = ShortConvolution(keys, *conv, is_sharded=self.has_groups)
        self.value_conv = ShortConvolution(values, *conv)
        self.step = one_for_each_head(config, heads, bias)
        self.forgetting = Forgetting(
            heads, settings.initial_rates, settings.initial_steps, settings.step_bias
        )
        self.skip = nn.Parameter(torch.empty(heads))
        self.initial, self.shard_dims = {"skip": Constant(1.0)}, {"skip": 0}

        self.gate = Linear(config, dim, values, bias)
        self.norm = GroupNorm(config, values, settings.n_groups if settings.norm_by_group else 1)
        self.out = Linear(config, values, dim, bias, ends_branch=True)
        self.training_scan: Callable[..., Any] = state_space_scan

    def forward(self, x: Tensor, starts: Tensor, state: Any) -> tuple[Tensor, Any]:
        of_query, of_key, of_value, memory = state or (None,) * 4
        to_heads = self.context.to_heads
        to_groups = to_heads if self.has_groups else self.context.whole
        query, of_query = self.query_conv(to_groups(self.query(x)), starts, of_query)
        key, of_key = self.key_conv(to_groups(self.key(x)), starts, of_key)
        value, of_value = self.value_conv(to_heads(self.value(x)), starts, of_value)
        value = value.unflatten(-1, (-1, self.head_dim))  # [rows, length, heads, head width]
        steps = self.forgetting.steps(self.step(x))
        steps = steps.clamp(self.settings.min_step, self.settings.max_step)

        scan = self.training_scan if self.training else state_space_scan
        y, memory = scan(
            query.unflatten(-1, (-1, self.state_dim)),
            key.unflatten(-1, (-1, self.state_dim)),
            (value * to_heads(steps)[..., None]).to(value.dtype),
            to_heads(self.forgetting.log_decay(steps)),
            starts,
            memory,
        )
        skip = self.context.group.own(compute_weight(self.skip)).to(value.dtype)
        y = self.context.to_tokens((y + skip[:, None] * value).flatten(2))
        return self.out(self.norm(y * F.silu(self.gate(x)))), (of_query, of_key, of_value, memory)

    def inputs_of_scan(self, random: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
        """Typical ones for two heads, on which to try a kernel."""
        query, key = (F.normalize(random(1, self.state_dim), dim=-1).to(dtype) for _ in range(2))
        return [query, key, random(2, self.head_dim).to(dtype), -0.1 * random(2).sigmoid()]

    def flops_per_token(self) -> float:
        """The state is written, and read."""
        return 6 * 2 * self.settings.inner_width * self.state_dim


class GroupNorm(nn.Module):
    """RMSNorm of each group of channels. Tensor ranks have whole groups, or share the only one."""

    def __init__(self, config: ModelConfig, channels: int, groups: int) -> None:
        super().__init__()
        self.eps, self.group_width = config.norm_eps, channels // groups
        self.weight = nn.Parameter(torch.empty(channels))
        self.initial, self.shard_dims = {"weight": Constant(1.0)}, {"weight": 0}
        self.split = TensorSplit()

    def forward(self, x: Tensor) -> Tensor:
        own_width = min(self.group_width, x.shape[-1])
        grouped = x.float().unflatten(-1, (-1, own_width))
        squares = (grouped * grouped).sum(-1, keepdim=True)
        if own_width < self.group_width:
            squares = self.split.group.sum(squares)
        normed = (grouped * torch.rsqrt(squares / self.group_width + self.eps)).flatten(-2)
        return (normed * compute_weight(self.weight)).to(x.dtype)
