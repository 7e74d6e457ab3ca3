"""RNNs whose gates do not see the state, so that all tokens' can be found at once.

Each channel follows h = kept * h + written. The layers are those of Lingua's fastRNN.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.built_ins import register_part
from bytelatent.core.shards import compute_weight
from bytelatent.models.config import ModelConfig
from bytelatent.models.initial_values import FromUniform
from bytelatent.models.layers import Linear
from bytelatent.models.mixers.config import HawkOptions, MinRnnOptions
from bytelatent.models.mixers.convolution import ShortConvolution
from bytelatent.models.mixers.forgetting import inverse_softplus
from bytelatent.models.mixers.mixer import ALL_AXES, Mixer
from bytelatent.models.ops.linear_scan import linear_scan

_HAWKS_EXPONENT = 8  # c in the paper
_STEEPEST_ROOT = 1000


def channel_scan(
    kept: Tensor, written: Tensor, starts: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """[rows, length, channels] twice -> all states, and the last one as [rows, 1, channels]."""
    kept = kept * ~starts[..., None]
    if state is not None:
        written = torch.cat([written[:, :1] + kept[:, :1] * state, written[:, 1:]], dim=1)
    states = linear_scan(kept.transpose(0, 1), written.transpose(0, 1)).transpose(0, 1)
    return states, states[:, -1:].clone()


class LinearRnn(Mixer):
    """The scan, and the gate and the matrix after it."""

    parallel_axes = ALL_AXES
    splits_heads = True

    def __init__(self, config: ModelConfig, layer: int, width: int) -> None:
        super().__init__(config, layer)
        self.value = Linear(config, config.dim, width, bias=False)
        self.gate = Linear(config, config.dim, width, bias=False)
        self.out = Linear(config, width, config.dim, bias=False, ends_branch=True)
        self.training_scan: Callable[..., Any] = channel_scan

    def coefficients(self, x: Tensor, starts: Tensor, history: Any) -> tuple[Tensor, Tensor, Any]:
        """Returns `kept` and `written`, [rows, length, channels] in fp32, and the new `history`
        of its convolutions."""
        raise NotImplementedError

    def forward(self, x: Tensor, starts: Tensor, state: Any) -> tuple[Tensor, Any]:
        history, last = state or (None, None)
        kept, written, history = self.coefficients(x, starts, history)
        scan = self.training_scan if self.training else channel_scan
        states, last = scan(kept, written, starts, last)
        gate = F.silu(self.gate(x))
        return self.out(self.context.to_tokens(states.to(gate.dtype)) * gate), (history, last)

    def inputs_of_scan(self, random: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
        """Typical ones, on which to try a kernel."""
        return [random(256).sigmoid(), random(256)]


@register_part("min_gru")
class MinGru(LinearRnn):
    """https://arxiv.org/abs/2410.01201"""

    def __init__(self, config: ModelConfig, layer: int, **options: Any) -> None:
        settings = MinRnnOptions(**options).sized_for(config)
        super().__init__(config, layer, width := settings.inner_width)
        self.update_gate = Linear(config, config.dim, width, bias=False)
        self.update_conv = ShortConvolution(width, settings.conv_size)

    def coefficients(self, x: Tensor, starts: Tensor, history: Any) -> tuple[Tensor, Tensor, Any]:
        to_heads = self.context.to_heads
        logits, history = self.update_conv(to_heads(self.update_gate(x)), starts, history)
        update = logits.float().sigmoid()
        return 1 - update, update * to_heads(self.value(x)), history


@register_part("min_lstm")
class MinLstm(LinearRnn):
    """https://arxiv.org/abs/2410.01201"""

    def __init__(self, config: ModelConfig, layer: int, **options: Any) -> None:
        settings = MinRnnOptions(**options).sized_for(config)
        super().__init__(config, layer, width := settings.inner_width)
        self.forget_gate = Linear(config, config.dim, width, bias=False)
        self.input_gate = Linear(config, config.dim, width, bias=False)
        self.forget_conv = ShortConvolution(width, settings.conv_size)
        self.input_conv = ShortConvolution(width, settings.conv_size)

    def coefficients(self, x: Tensor, starts: Tensor, history: Any) -> tuple[Tensor, Tensor, Any]:
        of_forget, of_input = history or (None, None)
        to_heads = self.context.to_heads
        keeping, of_forget = self.forget_conv(to_heads(self.forget_gate(x)), starts, of_forget)
        taking, of_input = self.input_conv(to_heads(self.input_gate(x)), starts, of_input)
        keeping, taking = keeping.float().sigmoid(), taking.float().sigmoid()
        total = keeping + taking + 1e-4
        return keeping / total, taking / total * to_heads(self.value(x)), (of_forget, of_input)


@register_part("hawk")
class Hawk(LinearRnn):
    """The recurrent block of https://arxiv.org/abs/2402.19427, with its RG-LRU."""

    def __init__(self, config: ModelConfig, layer: int, **options: Any) -> None:
        settings = HawkOptions(**options).sized_for(config)
        super().__init__(config, layer, width := settings.inner_width)
        self.heads = settings.n_heads
        self.value_conv = ShortConvolution(width, settings.conv_size)
        self.input_gate = Linear(config, width, width, bias=False)
        self.recurrence_gate = Linear(config, width, width, bias=False)
        self.rate = nn.Parameter(torch.empty(width // self.heads))  # Lambda, before its softplus
        # As in RecurrentGemma, exp(-softplus(rate)) starts on a ring between these two radii.
        on_a_ring = FromUniform(0.9**2, 0.999**2, lambda x: inverse_softplus(-x.log() / 2))
        self.initial = {"rate": on_a_ring}

    def coefficients(self, x: Tensor, starts: Tensor, history: Any) -> tuple[Tensor, Tensor, Any]:
        to_heads = self.context.to_heads
        value, history = self.value_conv(to_heads(self.value(x)), starts, history)
        all_channels = self.split.group.gather(self.context.to_tokens(value), 2)
        taking = to_heads(self.input_gate(all_channels)).float().sigmoid()
        forgetting = to_heads(self.recurrence_gate(all_channels)).float().sigmoid()

        rates = F.softplus(compute_weight(self.rate).float()).repeat(self.heads)
        own_rates = self.context.group.own(self.split.group.own(rates))
        log_kept = -_HAWKS_EXPONENT * forgetting * own_rates
        return log_kept.exp(), _gentle_root(-(2 * log_kept).expm1()) * taking * value, history


def _gentle_root(x: Tensor) -> Tensor:
    """The square root, with a bound on its derivative, which at 0 would be infinite."""
    root = x.detach().sqrt()
    slope = 1 / (2 * root).clamp(min=1 / _STEEPEST_ROOT)
    return root + slope * (x - x.detach())
