"""Gated DeltaNet (https://arxiv.org/abs/2412.06464), as in Qwen3-Next."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bytelatent.core.built_ins import register_part
from bytelatent.models.config import ModelConfig
from bytelatent.models.layers import Linear, Norm
from bytelatent.models.mixers.config import DeltaNetOptions
from bytelatent.models.mixers.convolution import ShortConvolution
from bytelatent.models.mixers.forgetting import Forgetting, one_for_each_head
from bytelatent.models.mixers.mixer import ALL_AXES, Mixer
from bytelatent.models.ops.delta_rule import delta_rule_scan


@register_part("gated_deltanet")
class GatedDeltaNet(Mixer):
    """Each head keeps a matrix from keys to values. A token corrects it for its own key."""

    parallel_axes = ALL_AXES
    splits_heads = True

    def __init__(self, config: ModelConfig, layer: int, **options: Any) -> None:
        super().__init__(config, layer)
        settings = DeltaNetOptions(**options).sized_for(config)
        key_heads, self.key_dim, self.heads, self.value_dim = settings.sizes
        dim, keys, values = config.dim, key_heads * self.key_dim, settings.inner_width

        self.query = Linear(config, dim, keys, bias=False)
        self.key = Linear(config, dim, keys, bias=False)
        self.value = Linear(config, dim, values, bias=False)
        self.query_conv = ShortConvolution(keys, settings.conv_size)
        self.key_conv = ShortConvolution(keys, settings.conv_size)
        self.value_conv = ShortConvolution(values, settings.conv_size)
        self.strength = one_for_each_head(config, self.heads)  # beta in the paper
        self.step = one_for_each_head(config, self.heads)
        self.forgetting = Forgetting(
            self.heads, initial_rates=(0.01, 16), initial_steps=(0.001, 0.1)
        )

        plain_rms = config.model_copy(update={"norm": "rms", "norm_offset": False})
        self.norm = Norm(plain_rms, self.value_dim)
        self.gate = Linear(config, dim, values, bias=False)
        self.out = Linear(config, values, dim, bias=False, ends_branch=True)
        self.training_scan: Callable[..., Any] = delta_rule_scan

    def forward(self, x: Tensor, starts: Tensor, state: Any) -> tuple[Tensor, Any]:
        of_query, of_key, of_value, memory = state or (None,) * 4
        to_heads = self.context.to_heads
        query, of_query = self.query_conv(to_heads(self.query(x)), starts, of_query)
        key, of_key = self.key_conv(to_heads(self.key(x)), starts, of_key)
        value, of_value = self.value_conv(to_heads(self.value(x)), starts, of_value)
        log_decay = self.forgetting.log_decay(self.forgetting.steps(self.step(x)))

        scan = self.training_scan if self.training else delta_rule_scan
        y, memory = scan(
            self._of_length(self.key_dim**-0.5, query),
            self._of_length(1.0, key),
            value.unflatten(-1, (-1, self.value_dim)),
            to_heads(log_decay),
            to_heads(self.strength(x).float().sigmoid()),
            starts,
            memory,
        )
        y = self.context.to_tokens(self.norm(y).flatten(2))
        return self.out(y * F.silu(self.gate(x))), (of_query, of_key, of_value, memory)

    def _of_length(self, length: float, x: Tensor) -> Tensor:
        """[rows, tokens, heads * key width] -> [rows, tokens, heads, key width]."""
        heads = x.unflatten(-1, (-1, self.key_dim)).float()
        factor = length * torch.rsqrt((heads * heads).sum(-1, keepdim=True) + 1e-6)
        return (heads * factor).to(x.dtype)

    def inputs_of_scan(self, random: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
        """Typical ones for two heads, on which to try a kernel."""
        query, key = (F.normalize(random(2, self.key_dim), dim=-1).to(dtype) for _ in range(2))
        value = random(2, self.value_dim).to(dtype)
        return [query, key, value, -0.1 * random(2).sigmoid(), random(2).sigmoid()]

    def flops_per_token(self) -> float:
        """The state is read for the key, written, and read for the query."""
        return 6 * 3 * self.heads * self.key_dim * self.value_dim
