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
        if (last := model.config.n_layers - 1) in self._layers:
            self._layers += model.config.mtp.layers_after(last)  # whose blocks are like that one
        shape = len(self._layers), moe.n_experts
        self._choices = torch.zeros(shape, dtype=torch.int64, device=world.device)
        self._losses = ["balance_loss", "z_loss"]
        self._losses += self._config.changed_keys(("device_balance_loss", "communication_loss"))
        self._sums = torch.zeros(len(self._losses) + 1, device=world.device)  # and of drops

    def forget(self) -> None:
        self._choices.zero_()
        self._sums.zero_()

    def observe(self, layer: int, x: Tensor, load: RoutingStatistics) -> Tensor:
        """Returns the stream, whose backward pass now also minimises this layer's losses."""
        by_row = self._losses_by_row(load)
        rows = self._rows() * self._world.layout.tensor  # Tensor ranks all find the same sums.
        losses = {name: by_row[name].sum() / rows for name in self._losses}
        self._choices[self._layers.index(layer)] += load.choices.sum(0)
        self._sums += torch.stack([*losses.values(), load.dropped]).detach()
        weights = {name: getattr(self._config, name) for name in losses}
        if not any(weights.values()):
            return x
        return _AlsoMinimising.apply(x, sum(weights[name] * losses[name] for name in losses))

    def _losses_by_row(self, load: RoutingStatistics) -> dict[str, Tensor]:
        """As in https://arxiv.org/abs/2405.04434. Context ranks each find a term of each loss."""
        moe, over_context = self._moe, self._model.context.group.sum
        choices = over_context(load.choices)
        tokens = (choices.sum(1, keepdim=True) / moe.top_k).clamp(min=1)  # [rows, 1]
        loads = choices * moe.n_experts / (moe.top_k * tokens)  # 1 where they are even
        shares = load.probabilities / tokens
        losses = {
            "balance_loss": (loads * shares).sum(1),
            "z_loss": load.squared_sizes / tokens[:, 0],
        }
        if len(self._losses) > len(losses):
            group_loads = loads.unflatten(1, (moe.n_groups, -1)).mean(2)
            group_shares = shares.unflatten(1, (moe.n_groups, -1)).sum(2)
            traffic = over_context(load.visits) * moe.n_groups / (moe.top_groups * tokens)
            losses["device_balance_loss"] = (group_loads * group_shares).sum(1)
            losses["communication_loss"] = (traffic * group_shares).sum(1)
        return losses

    def update(self, is_refused: Tensor) -> dict[str, Tensor]:
        """Collective. From the counts of the whole update, on all ranks."""
        if self._world.size > 1:
            dist.all_reduce(self._choices)
            dist.all_reduce(self._sums)
        loads, totals = self._choices * self._moe.n_experts, self._choices.sum(1, keepdim=True)
        steps = self._config.bias_rate * (1 - is_refused) * (totals - loads).sign()
        blocks = self._model.blocks | self._model.later_blocks
        for layer, step in zip(self._layers, steps, strict=True):
            if self._config.bias_rate and layer in blocks:
                blocks[layer].get_buffer("feed_forward.router.selection_bias").add_(step)
        relative, (*losses, dropped) = loads / totals, self._sums
        return {
            "experts/max_load": relative.max(),
            "experts/min_load": relative.min(),
            "experts/dropped": dropped / totals.sum(),
        } | {
            f"experts/{name}": total / len(self._layers)
            for name, total in zip(self._losses, losses, strict=True)
        }


class _AlsoMinimising(torch.autograd.Function):
    """A loss that rides on the stream needs no way of its own to a pipeline's last stage."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, torch.ones((), device=gradient.device)
