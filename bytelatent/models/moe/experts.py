"""Mixtures of experts (https://arxiv.org/abs/1701.06538), in the place of a dense feed-forward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.built_ins import LAYERS
from bytelatent.core.groups import ALONE
from bytelatent.core.precision import to_compute_dtype
from bytelatent.core.shards import compute_weight
from bytelatent.models.config import ModelConfig
from bytelatent.models.feed_forward import FeedForward, TokenInfo
from bytelatent.models.initial_values import Constant
from bytelatent.models.layers import ACTIVATIONS, BareNorm, Linear, Score, new_norm, optional_norm
from bytelatent.models.moe.routing import Router, RoutingStatistics


@LAYERS.register("experts")
def experts_with_norms(config: ModelConfig) -> tuple[nn.Module, nn.Module, nn.Module]:
    """A block's feed-forward, with the norms before and after it."""
    if config.moe and config.moe.branch_norms:
        return BareNorm(config), SideBySide(config), BranchNorms(config)
    post_norm = optional_norm(config, config.dim, config.post_norms)
    return optional_norm(config, config.dim, config.pre_norms), MixtureOfExperts(config), post_norm


class MixtureOfExperts(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        moe = config.moe
        assert moe is not None
        self.router, self.experts = Router(config), Experts(config, moe.n_experts)
        self.shared = FeedForward(config, moe.shared_dim) if moe.shared_dim else None
        self.shared_gate = Score(config) if moe.shared_gate else None

    def forward(
        self, x: Tensor, token_info: TokenInfo | None = None
    ) -> tuple[Tensor, RoutingStatistics | None]:
        route = self.router(x, token_info)
        y = self.experts(*(each.flatten(0, 1) for each in (x, route.experts, route.weights)))
        if self.shared is None:
            return y.view(x.shape), route.load
        shared, _ = self.shared(x)
        if self.shared_gate is not None:
            shared = shared * self.shared_gate(x).sigmoid()
        return y.view(x.shape) + shared, route.load


class SideBySide(nn.Module):
    """A dense feed-forward beside routed experts. Each puts its own gain on the normalised input.

    Their outputs stay apart, as [rows, length, 2 * dim], until `BranchNorms` has them whole.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        moe = config.moe
        assert moe is not None and moe.shared_dim
        self.router, self.experts = Router(config), Experts(config, moe.n_experts)
        self.shared = FeedForward(config, moe.shared_dim)
        self.shared_gain, self.experts_gain, self.router_gain = (
            nn.Parameter(torch.empty(config.dim), learns)
            for learns in (True, True, not config.routing.frozen)
        )
        self.initial = {f"{part}_gain": Constant(1.0) for part in ("shared", "experts", "router")}

    def forward(
        self, x: Tensor, token_info: TokenInfo | None = None
    ) -> tuple[Tensor, RoutingStatistics | None]:
        def scaled(gain: Tensor) -> Tensor:
            return x * compute_weight(gain).to(x.dtype)

        route = self.router(scaled(self.router_gain) * x.shape[-1] ** -0.5, token_info)
        inputs = (scaled(self.experts_gain), route.experts, route.weights)
        routed = self.experts(*(each.flatten(0, 1) for each in inputs))
        shared, _ = self.shared(scaled(self.shared_gain))
        return torch.cat([shared, routed.view(x.shape)], -1), route.load


class BranchNorms(nn.Module):
    """Normalises each output of `SideBySide`, and adds them."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.shared, self.routed = new_norm(config, config.dim), new_norm(config, config.dim)
        self.both = optional_norm(config, config.dim, config.post_norms)

    def forward(self, outputs: Tensor) -> Tensor:
        shared, routed = outputs.chunk(2, -1)
        return self.both(self.shared(shared) + self.routed(routed))


class Experts(nn.Module):
    """Many feed-forwards, of which each rank among the `holders` has an equal share."""

    def __init__(self, config: ModelConfig, count: int) -> None:
        super().__init__()
        dim, width = config.dim, config.expert_width
        self.count, self.holders = count, ALONE
        self.activation = ACTIVATIONS[config.activation]
        assert config.moe is not None
        self.limit, bias = config.moe.swiglu_limit, config.moe.biases or config.ffn_bias
        self.gate = Linear(config, dim, width, bias, stack=count) if config.ffn_gated else None
        self.up = Linear(config, dim, width, bias, stack=count)
        self.down = Linear(config, width, dim, bias, ends_branch=True, stack=count)

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """[tokens, dim], and [tokens, top_k] twice -> the weighted sum of the experts' outputs."""
        by_expert, order = experts.flatten().sort(stable=True)
        numbers = torch.arange(self.count, device=x.device)
        ends = torch.searchsorted(by_expert, numbers, right=True, out_int32=True)
        sources, places = order // experts.shape[1], order.argsort().view(experts.shape)
        rows = _Spread.apply(to_compute_dtype(x), sources, places)
        compute = self._compute if self.holders.size == 1 else self._compute_at_holders
        return _Collect.apply(compute(rows, weights.reshape(-1, 1)[order], ends), sources, places)

    def _compute(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        hidden = self.up(rows, ends)
        if self.gate is None:
            hidden = self.activation(hidden)
        elif self.limit is None:
            hidden = self.activation(self.gate(rows, ends)) * hidden
        else:
            hidden = _clamped_swiglu(self.gate(rows, ends), hidden, self.limit)
        if self.down.bias is not None:
            return (self.down(hidden, ends) * weights).to(rows.dtype)
        # Weighed before the last matmul, whose output the backward pass then does not need.
        return self.down((hidden * weights).to(rows.dtype), ends)

    def _compute_at_holders(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """Every rank takes each step, and so does its backward pass, even with no rows at all."""
        holders = self.holders
        sent = ends.diff(prepend=ends.new_zeros(1)).view(holders.size, -1)
        received = holders.swap(sent, split=0, join=0)
        outgoing, incoming = torch.stack([sent.sum(1), received.sum(1)]).tolist()
        own = torch.arange(sent.shape[1], device=rows.device).repeat(holders.size)
        bound_for = own.repeat_interleave(received.flatten(), output_size=sum(incoming))
        order = bound_for.argsort(stable=True)
        arrived, their_weights = (
            holders.exchange(each[: sum(outgoing)], outgoing, incoming).index_select(0, order)
            for each in (rows, weights)
        )
        y = self._compute(arrived, their_weights, received.sum(0).cumsum(0).int())
        y = holders.exchange(y.index_select(0, order.argsort()), incoming, outgoing)
        return F.pad(y, (0, 0, 0, len(rows) - len(y)))


def _clamped_swiglu(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    """From gpt-oss (https://arxiv.org/abs/2508.10925). With this factor, SiLU is nearly GELU."""
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-limit, limit) + 1)


class _Spread(torch.autograd.Function):
    """Copies each token to its `places`. As `_Collect`'s adjoint, it needs no atomic additions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _sum_of(gradient, *ctx.saved_tensors), None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(sources)
        return _sum_of(rows, places)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, *ctx.saved_tensors), None, None


def _sum_of(rows: Tensor, places: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # which fuses the two
        return rows[places].sum(1, dtype=rows.dtype)
    return F.embedding_bag(places, rows, mode="sum")
