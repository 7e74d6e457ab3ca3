"""Keeps the experts' loads even: by losses, and by each router's selection bias."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from bytelatent.models.decoder import Decoder
from bytelatent.models.moe.routing import RoutingStatistics

if TYPE_CHECKING:
    from bytelatent.parallel.world import World


class Balancer:
    """Sees each block's load from outside it, where recomputation does not count it again."""

    def __init__(self, model: Decoder, rows: Callable[[], int], world: "World") -> None:
        """`rows` gives the current global batch."""
        moe = model.config.moe
        assert moe is not None
        self._moe, self._config, self._model = moe, model.config.routing, model
        self._rows, self._world = rows, world
        self._layers = model.config.expert_layers
        shape = len(self._layers), moe.n_experts
        self._choices = torch.zeros(shape, dtype=torch.int64, device=world.device)
        self._sums = torch.zeros(3, device=world.device)  # of the two losses, and of drops

    def forget(self) -> None:
        self._choices.zero_()
        self._sums.zero_()

    def observe(self, layer: int, x: Tensor, load: RoutingStatistics) -> Tensor:
        """Returns the stream, whose backward pass now also minimises this layer's losses."""
        config, moe, copies = self._config, self._moe, self._world.layout.tensor
        choices = self._model.context.group.sum(load.choices)
        tokens = (choices.sum(1) / moe.top_k).clamp(min=1)
        agreement = (choices * load.probabilities).sum(1) * moe.n_experts / moe.top_k
        balance = (agreement / tokens**2).sum() / (self._rows() * copies)
        size = (load.squared_sizes / tokens).sum() / (self._rows() * copies)
        self._choices[self._layers.index(layer)] += load.choices.sum(0)
        self._sums += torch.stack([balance, size, load.dropped]).detach()
        if not (config.balance_loss or config.z_loss):
            return x
        return _AlsoMinimising.apply(x, config.balance_loss * balance + config.z_loss * size)

    def update(self, is_refused: Tensor) -> dict[str, Tensor]:
        """Collective. From the counts of the whole update, on all ranks."""
        if self._world.size > 1:
            dist.all_reduce(self._choices)
            dist.all_reduce(self._sums)
        loads, totals = self._choices * self._moe.n_experts, self._choices.sum(1, keepdim=True)
        steps = self._config.bias_rate * (1 - is_refused) * (totals - loads).sign()
        for layer, step in zip(self._layers, steps, strict=True):
            if self._config.bias_rate and layer in self._model.blocks:
                bias = self._model.blocks[layer].get_buffer("feed_forward.router.selection_bias")
                bias.add_(step)
        relative, (balance, size, dropped) = loads / totals, self._sums
        return {
            "experts/max_load": relative.max(),
            "experts/min_load": relative.min(),
            "experts/dropped": dropped / totals.sum(),
            "experts/balance_loss": balance / len(self._layers),
            "experts/z_loss": size / len(self._layers),
        }


class _AlsoMinimising(torch.autograd.Function):
    """A loss that rides on the stream needs no way of its own to a pipeline's last stage."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, torch.ones((), device=gradient.device)
