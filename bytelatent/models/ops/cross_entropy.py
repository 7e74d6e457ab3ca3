"""The cross-entropy of a chunk of logits, with its gradient, in two forms of the same function."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bytelatent.core.groups import ALONE, Group
from bytelatent.models.ops.kernels import softcapped

# The score of a column that only pads the vocabulary. It is finite, so 0 times it is still 0.
PADDING_SCORE = -1e30


class ChunkLoss(NamedTuple):
    total: Tensor
    """The weighted sum of the losses, or this rank's term of it if the vocabulary is split."""
    logits_grad: Tensor
    """[n, columns]."""
    row_scales: Tensor | None
    """[n]: what each row of that is still to be multiplied by, if anything."""


# Logits [n, columns], targets [n], weights [n], the columns that are not padding, the soft cap, and
# the ranks that hold the vocabulary. The targets count from this rank's first entry.
LossKernel = Callable[[Tensor, Tensor, Tensor, int, float | None, Group], ChunkLoss]


def loss_in_place(
    logits: Tensor,
    targets: Tensor,
    weights: Tensor,
    entries: int,
    softcap: float | None,
    holders: Group = ALONE,
) -> ChunkLoss:
    """For running eagerly, where each operation is a pass over the logits. It overwrites them."""
    scores, slope = logits.float(), None
    if softcap is not None:
        slope = torch.addcmul(scores.new_ones(()), scores.div_(softcap).tanh_(), scores, value=-1)
        scores.mul_(softcap)
    scores[:, entries:] = PADDING_SCORE
    places, is_here = find_targets(targets, entries)
    top, wanted = scores.amax(1, keepdim=True), scores.gather(1, places)
    probabilities = torch.softmax(scores, 1, out=scores)
    # By way of the likeliest token, whose probability cannot underflow as the target's can.
    above_top = -probabilities.amax(1, keepdim=True).log()
    if holders.size > 1:
        own_total = top + above_top
        total = holders.gather(own_total, 1).logsumexp(1, keepdim=True)
        probabilities.mul_((own_total - total).exp())
        above_top = total - top
    losses = ((top - wanted + above_top) * is_here).squeeze(1)
    gradient = probabilities.scatter_(1, places, probabilities.gather(1, places) - is_here)
    if slope is not None:
        gradient.mul_(slope)
    # The weights are left to the caller, who has smaller tensors to multiply.
    return ChunkLoss((losses * weights).sum(), gradient.to(logits.dtype), weights)


def loss_for_compiler(
    logits: Tensor,
    targets: Tensor,
    weights: Tensor,
    entries: int,
    softcap: float | None,
    holders: Group = ALONE,
) -> ChunkLoss:
    """For torch.compile, which makes it one kernel that reads the logits and writes their gradient.

    The target is found by comparing, since scattering to it would take a copy in fp32.
    """
    columns = torch.arange(logits.shape[1], device=logits.device)
    capped = softcapped(logits.float(), softcap)
    scores = capped if entries == len(columns) else capped.where(columns < entries, PADDING_SCORE)
    is_target = (columns == targets[:, None]) & (columns < entries)

    # The log of the softmax's denominator stays in two parts, since their sum would be rounded.
    top = scores.amax(1, keepdim=True)
    above_top = (scores - top).exp().sum(1, keepdim=True).log()
    if holders.size > 1:
        above_top = holders.gather(top + above_top, 1).logsumexp(1, keepdim=True) - top
    is_here = (targets >= 0) & (targets < entries)
    losses = (top[:, 0] - scores.where(is_target, 0).sum(1) + above_top[:, 0]) * is_here

    gradient = ((scores - top - above_top).exp() - is_target.float()) * weights[:, None]
    if softcap is not None:
        gradient = gradient * (1 - (capped / softcap).square())
    return ChunkLoss((losses * weights).sum(), gradient.to(logits.dtype), None)


def compiled_loss() -> LossKernel:
    """Compiled once for any number of rows, which varies with the tokens that are scored."""
    compiled = torch.compile(loss_for_compiler)

    def loss(
        logits: Tensor,
        targets: Tensor,
        weights: Tensor,
        entries: int,
        softcap: float | None,
        holders: Group = ALONE,
    ) -> ChunkLoss:
        if len(logits) < 2:  # The compiler would make a graph for each of these sizes.
            return loss_in_place(logits, targets, weights, entries, softcap, holders)
        # The compiler would also tell a chunk that is a view from one that is not.
        targets, weights = targets.detach(), weights.detach()
        for rows in (logits, targets, weights):
            torch._dynamo.mark_dynamic(rows, 0)
        return compiled(logits, targets, weights, entries, softcap, holders)

    return loss


def find_targets(targets: Tensor, entries: int) -> tuple[Tensor, Tensor]:
    """[n, 1] twice: a place among this rank's entries, and 1.0 where that is the target's."""
    places = targets.clamp(0, entries - 1)
    return places[:, None], (places == targets).float()[:, None]
