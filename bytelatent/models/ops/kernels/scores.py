"""What all attention kernels share."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from bytelatent.core.groups import Group
from bytelatent.models.config import ModelConfig
from bytelatent.models.positions import alibi_slopes

# Query, key and value -> output, all [rows, length, heads, head width].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
# The same, with the log of each softmax's denominator [rows, length, heads, 1] in fp32, by which
# attention to several parts of the keys adds up.
AttendToPart = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

MASKED = -1e30  # finite, since a query may see no key of a part


@dataclass(frozen=True)
class Scores:
    """What happens to the products of queries and keys, other than masking."""

    scale: float
    softcap: float | None = None
    slopes: Tensor | None = None
    """[heads], for ALiBi."""
    dropout: float = 0.0
    wants_totals: bool = False
    """An `Attend` returns its output `with_log_totals`, for attention sinks."""

    @classmethod
    def of(cls, config: ModelConfig, device: torch.device, training: bool) -> "Scores":
        slopes = alibi_slopes(config.n_heads, device) if config.positions == "alibi" else None
        dropout = (config.attention_dropout or 0.0) if training else 0.0
        cap, wants_totals = config.attention_softcap, config.attention_sinks
        return cls(config.score_scale, cap, slopes, dropout, wants_totals)

    @property
    def are_plain(self) -> bool:
        return self.slopes is None and not self.are_beyond_sdpa

    @property
    def are_beyond_sdpa(self) -> bool:
        """None of its kernels caps its scores, or has a gradient for the softmax's denominator."""
        return self.softcap is not None or self.wants_totals

    def of_own_heads(self, group: Group) -> "Scores":
        return self if self.slopes is None else replace(self, slopes=group.own(self.slopes))


def with_log_totals(output: Tensor, log_totals: Tensor) -> Tensor:
    """Joins the two results of an `AttendToPart`, in fp32. As one more channel, the totals pass
    through all that lies between a kernel and its layer, such as a cache or other ranks."""
    return torch.cat([output.float(), log_totals], dim=-1)


def softcapped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)


def widen_heads(x: Tensor) -> Tensor:
    """Pads the last dimension to a width that all fused kernels take: 16 or more, in steps of 8.

    The zeros change no score, and only add zeros to the output, which the caller cuts off.
    """
    width = x.shape[-1]
    missing = max(16 - width, -width % 8)
    return F.pad(x, (0, missing)) if missing else x
