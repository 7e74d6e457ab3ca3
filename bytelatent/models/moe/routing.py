"""Chooses each token's experts."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.randomness import uniform
from bytelatent.core.roles import Role
from bytelatent.core.shards import compute_weight
from bytelatent.models.config import ModelConfig
from bytelatent.models.feed_forward import TokenInfo
from bytelatent.models.initial_values import Constant, TruncatedNormal
from bytelatent.models.splits import ContextSplit


class RoutingStatistics(NamedTuple):
    """Sums over this rank's real tokens of each row."""

    choices: Tensor
    """[rows, experts], before any is dropped."""
    probabilities: Tensor
    """[rows, experts]."""
    squared_sizes: Tensor
    """[rows], of the logits' logsumexp."""
    dropped: Tensor
    visits: Tensor
    """[rows, groups]: the tokens that choose any expert of each."""


class Route(NamedTuple):
    experts: Tensor
    """[rows, length, top_k]. One past the last expert stands for none."""
    weights: Tensor
    load: RoutingStatistics | None = None


class Router(nn.Module):
    selection_bias: Tensor | None

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.moe is not None
        self.moe, self.routing = config.moe, config.routing
        experts = config.moe.n_experts
        self.weight = nn.Parameter(torch.empty(experts, config.dim), not config.routing.frozen)
        self.roles = {"weight": Role("readout")}
        learns = not config.routing.frozen
        self.bias = nn.Parameter(torch.empty(experts), learns) if config.moe.biases else None
        # A buffer, which FSDP leaves in fp32: its steps are too small for bf16.
        bias = torch.empty(experts) if config.moe.selection_bias else None
        self.register_buffer("selection_bias", bias)
        std = config.init_base_std or config.dim**-0.5
        zero = Constant(0.0)
        self.initial = {"weight": TruncatedNormal(std), "bias": zero, "selection_bias": zero}
        self.context = ContextSplit()

    def forward(self, x: Tensor, token_info: TokenInfo | None) -> Route:
        """Without `token_info`, as in inference, there is no noise, no capacity and no count."""
        moe, logits = self.moe, self._logits(x, token_info)
        scores = logits.softmax(-1) if moe.scoring == "softmax" else logits.sigmoid()
        experts = self._choose(scores.detach(), token_info)
        weights = scores.gather(-1, experts)
        weights = (_shares(weights) if moe.normalize else weights) * moe.scale
        if token_info is None:
            return Route(experts, weights)
        is_real = token_info.is_real[..., None]
        wanted = experts.where(is_real, moe.n_experts)
        granted = self._within_capacity(wanted)
        load = RoutingStatistics(
            self._count(wanted.flatten(1)),
            (_shares(scores) * is_real).sum(1),
            (logits.logsumexp(-1).square() * token_info.is_real).sum(1),
            (granted != wanted).sum(),
            self._visits(wanted),
        )
        return Route(granted, weights, load)

    def _logits(self, x: Tensor, token_info: TokenInfo | None) -> Tensor:
        x, routing = x.float(), self.routing
        if token_info is not None and routing.input_jitter:
            x = x * (1 + routing.input_jitter * (2 * uniform(token_info.serials, x.shape[-1]) - 1))
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(x, compute_weight(self.weight).float())
        if self.bias is not None:
            logits = logits + compute_weight(self.bias).float()
        if token_info is not None and routing.logit_noise:
            normal = (
                math.sqrt(2) * (2 * uniform(~token_info.serials, logits.shape[-1]) - 1).erfinv()
            )
            logits = logits + routing.logit_noise * normal
        return logits

    def _choose(self, scores: Tensor, token_info: TokenInfo | None) -> Tensor:
        moe = self.moe
        if token_info is not None and self.routing.force_balance:
            turns = torch.arange(moe.top_k, device=scores.device)
            return (token_info.serials[..., None] * moe.top_k + turns) % moe.n_experts
        if self.selection_bias is not None:
            scores = scores + self.selection_bias
        if moe.top_groups < moe.n_groups:
            grouped = scores.unflatten(-1, (moe.n_groups, -1))
            judges = 1 if moe.group_score == "best" else min(2, grouped.shape[-1])
            merits = grouped.topk(judges).values.sum(-1)
            closed = torch.full_like(merits, -math.inf)
            closed = closed.scatter(-1, merits.topk(moe.top_groups).indices, 0.0)
            scores = (grouped + closed[..., None]).flatten(-2)
        return scores.topk(moe.top_k).indices

    def _within_capacity(self, experts: Tensor) -> Tensor:
        """A row's earlier tokens go first, so no token's place depends on a later one's choice."""
        if self.routing.capacity_factor is None:
            return experts
        none, rows = self.moe.n_experts, self.context.whole(experts)
        asked = self._count(rows).cumsum(1)
        share = asked[:, -1:].sum(-1, keepdim=True).double() / none
        is_late = asked.gather(-1, rows % none) > (self.routing.capacity_factor * share).ceil()
        return self.context.own(rows.masked_fill(is_late, none))

    def _visits(self, experts: Tensor) -> Tensor:
        """[rows, length, top_k] -> [rows, groups]."""
        groups = torch.arange(self.moe.n_groups, device=experts.device)
        chosen = experts // (self.moe.n_experts // self.moe.n_groups)
        return (chosen[..., None] == groups).any(2).sum(1)

    def _count(self, experts: Tensor) -> Tensor:
        """[..., choices] -> [..., experts]."""
        counts = experts.new_zeros(*experts.shape[:-1], self.moe.n_experts + 1)
        return counts.scatter_add(-1, experts, torch.ones_like(experts))[..., :-1]


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)
