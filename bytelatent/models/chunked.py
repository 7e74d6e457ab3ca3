"""Losses and log-probabilities in chunks, since all logits would dwarf the other activations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bytelatent.core.groups import ALONE, Group
from bytelatent.core.precision import compute_in
from bytelatent.models.kernels import softcapped
from bytelatent.models.products import linear, outer

# Logits in a chunk: the fewest at which the matmuls still run at full speed.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}

LossKernel = Callable[[Tensor, Tensor, float | None, Group], tuple[Tensor, Tensor]]


def loss_and_gradient(
    logits: Tensor, targets: Tensor, softcap: float | None, holders: Group = ALONE
) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy [n], and its gradient [n, vocabulary]. May overwrite `logits`.

    If several ranks are `holders` of the vocabulary, `targets` count from this one's first entry,
    and the losses are its terms of their sums.
    """
    scores, slope = logits.float(), None
    if softcap is not None:  # in place, since each pass over the logits costs as much as softmax
        slope = torch.addcmul(scores.new_ones(()), scores.div_(softcap).tanh_(), scores, value=-1)
        scores.mul_(softcap)
    places, is_here = find_targets(targets, scores)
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
    return losses, (gradient if slope is None else gradient.mul_(slope)).to(logits.dtype)


def find_targets(targets: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """[n, 1] twice: a place among the logits, and 1.0 where that is the target's."""
    places = targets.clamp(0, logits.shape[1] - 1)
    return places[:, None], (places == targets).float()[:, None]


@dataclass(frozen=True)
class Vocabulary:
    size: int
    softcap: float | None = None
    holders: Group = ALONE
    """Ranks that each hold some rows of the weight."""
    loss_kernel: LossKernel = loss_and_gradient

    def local(self, ids: Tensor) -> Tensor:
        """Counted from this rank's first entry."""
        return ids - self.holders.span(self.size).start

    def chunks(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Of even size, and the same on all holders. Empty tensors give one empty chunk."""
        budget = CHUNK_LOGITS["cuda" if tensors[0].is_cuda else "cpu"]
        entries = -(-self.size // self.holders.size)
        count = max(1, -(-len(tensors[0]) // max(1, budget // entries)))
        return zip(*(tensor.chunk(count) for tensor in tensors), strict=True)


class _Gradients:
    """Of the hidden states, and of the weight and the bias unless they are frozen."""

    def __init__(self, ctx: Any, hidden: Tensor, weight: Tensor) -> None:
        self.hidden = torch.empty_like(hidden)
        self.needs_weight, needs_bias = ctx.needs_input_grad[1:3]
        self.weight: Tensor | None = None
        self.bias = weight.new_zeros(len(weight), dtype=torch.float32) if needs_bias else None

    def add(
        self, logits_grad: Tensor, scale: Tensor, chunk: Tensor, matrix: Tensor, into: Tensor
    ) -> None:
        """`scale` [n] multiplies each row's gradient, which is cheaper here than on the logits."""
        into.copy_(linear(logits_grad, matrix.T) * scale[:, None])
        scaled = (chunk * scale[:, None]).to(chunk.dtype)
        if self.needs_weight:
            self.weight = outer(logits_grad, scaled, self.weight)
        if self.bias is not None:
            self.bias += scale.to(chunk.dtype) @ logits_grad


class Moments(torch.autograd.Function):
    """Keeps no logits: the backward pass forms them again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        vocabulary: Vocabulary,
        temperature: float,
        with_mean: bool,
    ) -> Tensor:
        matrix, parts = weight.to(hidden.dtype), []
        for chunk, wanted in vocabulary.chunks(hidden, targets):
            scores = _tempered(linear(chunk, matrix, bias), vocabulary.softcap, temperature)
            places, is_here = find_targets(wanted, scores)
            top, target = scores.amax(1), (scores.gather(1, places) * is_here)[:, 0]
            shares = torch.softmax(scores, 1, out=None if with_mean else scores)
            moments = [target, top - shares.amax(1).log()]
            parts.append(
                torch.stack(moments + ([shares.mul_(scores).sum(1)] if with_mean else []), 1)
            )
            del scores, shares
        ctx.save_for_backward(hidden, weight, bias, targets, result := torch.cat(parts))
        ctx.settings = vocabulary, temperature
        return result

    @staticmethod
    def backward(ctx: Any, moments_grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, bias, targets, moments), (vocabulary, temperature) = (
            ctx.saved_tensors,
            ctx.settings,
        )
        gradients, matrix = _Gradients(ctx, hidden, weight), weight.to(hidden.dtype)
        bias = None if bias is None else bias.to(hidden.dtype)
        for chunk, wanted, known, incoming, rows in vocabulary.chunks(
            hidden, targets, moments, moments_grad, gradients.hidden
        ):
            scores = _tempered(linear(chunk, matrix, bias), vocabulary.softcap, temperature)
            slope = (
                vocabulary.softcap and 1 - (scores * (temperature / vocabulary.softcap)).square()
            )
            factor = incoming[:, 1:2]
            if known.shape[1] == 3:
                factor = (scores + (1 - known[:, 2:])).mul_(incoming[:, 2:]).add_(factor)
            places, is_here = find_targets(wanted, scores)
            gradient = torch.softmax(scores, 1, out=scores).mul_(factor)
            gradient.scatter_add_(1, places, incoming[:, :1] * is_here)
            gradient = (gradient if slope is None else gradient.mul_(slope)).to(chunk.dtype)
            scale = torch.full_like(known[:, 0], 1 / temperature)
            gradients.add(gradient, scale, chunk, matrix, into=rows)
            del scores, gradient, factor
        return gradients.hidden, gradients.weight, gradients.bias, None, None, None, None


def _tempered(logits: Tensor, softcap: float | None, temperature: float) -> Tensor:
    scores = softcapped(logits.float(), softcap)
    return scores if temperature == 1 else scores.div_(temperature)


class CrossEntropy(torch.autograd.Function):
    """Forms the gradients while each chunk's logits are at hand, so none is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scales: Tensor,
        vocabulary: Vocabulary,
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        gradients, matrix = _Gradients(ctx, hidden, weight), weight.to(hidden.dtype)
        for chunk, wanted, scale, rows in vocabulary.chunks(
            hidden, targets, scales, gradients.hidden
        ):
            losses, logits_grad = vocabulary.loss_kernel(
                linear(chunk, matrix, bias), wanted, vocabulary.softcap, vocabulary.holders
            )
            total += (losses * scale).sum()
            gradients.add(logits_grad, scale, chunk, matrix, into=rows)
            del logits_grad  # or two chunks would be alive at once
        ctx.gradients = gradients.hidden, gradients.weight, gradients.bias
        return total

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor) -> tuple[Tensor | None, ...]:
        # A zero-bubble pipeline comes here twice: for the inputs, and later for the weights.
        if torch._C._autograd._get_current_graph_task_keep_graph():
            gradients = [None if each is None else each * total_grad for each in ctx.gradients]
        else:
            gradients = [None if each is None else each.mul_(total_grad) for each in ctx.gradients]
            del ctx.gradients  # autograd adopts a gradient that nothing else holds
        return *gradients, None, None, None


class Mixed(torch.autograd.Function):
    """Mixtures of a table's rows. Their shares come in chunks, and again for the backward pass."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, shares: Callable[[], Iterator[Tensor]]) -> Tensor:
        mixed = torch.cat([linear(chunk, table.to(chunk.dtype).T) for chunk in shares()])
        ctx.shares = shares
        return mixed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None]:
        total, done = None, 0
        with compute_in(gradient.dtype, gradient.device):
            for chunk in ctx.shares():
                total = outer(chunk, gradient[done : (done := done + len(chunk))], total)
        return total, None
