"""Layers that mix tokens by carrying a state, in the place of attention."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.func import functional_call

from bytelatent.core.errors import UserError
from bytelatent.core.groups import Group
from bytelatent.core.masks import MaskSpec
from bytelatent.core.shards import compute_weight
from bytelatent.models.caches.cache import Cache
from bytelatent.models.config import ModelConfig
from bytelatent.models.splits import ContextSplit, TensorSplit

ALL_AXES = ("tensor", "pipeline", "context", "expert")


class Mixer(nn.Module):
    """A layer that mixes tokens and carries a state, such as a recurrence or a convolution.

    Register a subclass with `register_part`, and name it in `model.mixers`. The block puts a norm
    before it and adds its output to the residual stream. Its parameters start as its constructor
    sets them, from the run's seed.
    """

    parallel_axes: ClassVar[tuple[str, ...]] = ("pipeline", "expert")
    """Besides FSDP. With "tensor" or "context", each of those ranks runs it on whole rows."""
    splits_heads: ClassVar[bool] = False
    """It shares its work out among those ranks instead. Tensor ranks have the parts of its
    parameters that its modules' `shard_dims` give them, and their outputs are added up. A context
    rank's `x` has only its own tokens, which `self.context.to_heads` trades for whole rows."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.config = config
        self.layer = layer
        self.split = TensorSplit()
        self.context = ContextSplit()

    def forward(self, x: Tensor, starts: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Returns the output [rows, length, dim], and the state after the last token.

        x: [rows, length, dim].
        starts: booleans [rows, length], true where all before must be forgotten, the state too.
        state: None at first, and then what the last call returned. It is a tensor with the rows
            first, or any tuples, lists and dictionaries of such tensors.
        """
        raise NotImplementedError(f"{type(self).__name__} needs forward(x, starts, state).")

    def flops_per_token(self) -> float:
        """Of the forward and backward pass, besides those of its matrices. MFU counts them."""
        return 0


def starts_in(mask: MaskSpec) -> Tensor:
    """[rows, length]: true at the first token of each row, and of each document in it."""
    starts = torch.zeros_like(mask.positions, dtype=torch.bool)
    if mask.segment_ids is not None:
        starts = mask.segment_ids != mask.segment_ids.roll(1, dims=1)
    starts[:, 0].fill_(True)
    return starts


@dataclass(frozen=True)
class MixWholeRows:
    """Runs a mixer over rows that it sees from their first token, as in training and scoring."""

    starts: Tensor
    branch_ids: Tensor | None
    tensor_group: Group
    context: ContextSplit

    def __call__(self, mixer: Mixer, x: Tensor) -> Tensor:
        if self.branch_ids is None:
            return self._mix(mixer, x, self.starts)
        x = self.context.whole(x)
        first, second = (self._along_branch(mixer, x, without=other) for other in (2, 1))
        return self.context.own(torch.where((self.branch_ids == 2)[..., None], second, first))

    def _mix(self, mixer: Mixer, x: Tensor, starts: Tensor) -> Tensor:
        """Of this rank's tokens."""
        if mixer.splits_heads:
            return _run(mixer, x, starts, None, self.tensor_group)[0]
        y, _ = _run(mixer, self.context.whole(x), starts, None, self.tensor_group)
        return self.context.own(y)

    def _along_branch(self, mixer: Mixer, x: Tensor, without: int) -> Tensor:
        """Two branches share a prefix and must not see each other, so each gets a pass.

        The other one's tokens move to the end of the row, where causality hides them.
        """
        assert self.branch_ids is not None
        order = (self.branch_ids == without).int().argsort(dim=1, stable=True)  # [rows, length]
        moved = x.gather(1, order[..., None].expand_as(x))
        y = self._mix(mixer, self.context.own(moved), self.starts.gather(1, order))
        y = self.context.whole(y)
        return y.gather(1, order.argsort(dim=1)[..., None].expand_as(y))


@dataclass(frozen=True)
class MixFromCache:
    """Runs a mixer over the newest tokens, from the state that the cache keeps for its layer."""

    cache: Cache
    layer: int
    positions: Tensor
    tensor_group: Group

    @torch.compiler.disable
    def __call__(self, mixer: Mixer, x: Tensor) -> Tensor:
        def mix(state: Any, rows: Tensor, positions: Tensor) -> tuple[Tensor, Any]:
            # A short prompt's filler comes first, and has position 0 as its first token does.
            return _run(mixer, rows, positions == 0, state, self.tensor_group)

        return self.cache.carry_state(self.layer, mix, x, self.positions)


def _run(
    mixer: Mixer, x: Tensor, starts: Tensor, state: Any, tensor_group: Group
) -> tuple[Tensor, Any]:
    if tensor_group.size == 1:
        result = mixer(x, starts, state)
    else:  # torch's own modules cannot compute with distributed tensors beside plain ones.
        weights = {name: compute_weight(each) for name, each in mixer.named_parameters()}
        result = functional_call(mixer, weights, (x, starts, state))
    if not (isinstance(result, tuple) and len(result) == 2 and result[0].shape == x.shape):
        raise UserError(
            f"{type(mixer).__name__}.forward must return a pair: an output with the shape of x, "
            "and the state."
        )
    y, state = result[0].to(x.dtype), result[1]
    if mixer.splits_heads or tensor_group.size == 1:
        return y, state
    # The block sums the outputs of the tensor ranks, which have all computed the same.
    return y / tensor_group.size, state
