"""Losses and log-probabilities in chunks, since all logits would dwarf the other activations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bytelatent.core.groups import ALONE, Group
from bytelatent.core.precision import compute_in
from bytelatent.models.ops.cross_entropy import (
    PADDING_SCORE,
    LossKernel,
    find_targets,
    loss_in_place,
)
from bytelatent.models.ops.kernels import softcapped
from bytelatent.models.ops.products import linear, outer

# Logits in a chunk: the fewest at which the matmuls still run at full speed.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}

# A GPU's fast matmuls need rows of a multiple of 16 bytes, and do best at a multiple of 128.
ALIGNMENT = {"cpu": 1, "cuda": 8}
_PADDED_MULTIPLE = 64


@dataclass(frozen=True)
class Vocabulary:
    size: int
    softcap: float | None = None
    holders: Group = ALONE
    """Ranks that each hold some rows of the weight."""
    loss_kernel: LossKernel = loss_in_place

    def local(self, ids: Tensor) -> Tensor:
        """Counted from this rank's first entry."""
        return ids - self.holders.span(self.size).start

    def chunks(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Of even size, and the same on all holders. Empty tensors give one empty chunk."""
        budget = CHUNK_LOGITS["cuda" if tensors[0].is_cuda else "cpu"]
        entries = -(-self.size // self.holders.size)
        count = max(1, -(-len(tensors[0]) // max(1, budget // entries)))
        return zip(*(tensor.chunk(count) for tensor in tensors), strict=True)


def aligned(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """With rows of zeros added, if a vocabulary such as GPT-2's 50,257 needs them."""
    if len(weight) % ALIGNMENT["cuda" if weight.is_cuda else "cpu"] == 0:
        return weight, bias
    missing = -len(weight) % _PADDED_MULTIPLE
    return F.pad(weight, (0, 0, 0, missing)), None if bias is None else F.pad(bias, (0, missing))


class _Projection:
    """The head's matmuls for one chunk after another, and the gradients that they add up to."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.entries = len(weight)
        bias = None if bias is None else bias.to(hidden.dtype)
        self._matrix, self._bias = aligned(weight.to(hidden.dtype), bias)
        self._weight_grad: Tensor | None = None
        self._bias_grad: Tensor | None = None

    def logits(self, chunk: Tensor) -> Tensor:
        """[n, dim] -> [n, columns]. The columns from `entries` on are padding."""
        return linear(chunk, self._matrix, self._bias)

    def add_gradients(
        self, ctx: Any, logits_grad: Tensor, scales: Tensor | None, chunk: Tensor, into: Tensor
    ) -> None:
        """Writes the chunk's gradient `into`. Any `scales` [n] multiply the logits' gradient."""
        needs_weight, needs_bias = ctx.needs_input_grad[1:3]
        if scales is None:
            torch.mm(logits_grad, self._matrix, out=into)
        else:
            into.copy_(linear(logits_grad, self._matrix.T) * scales[:, None])
            chunk = (chunk * scales[:, None]).to(chunk.dtype)
        if needs_weight:
            self._weight_grad = outer(logits_grad, chunk, self._weight_grad)
        if needs_bias:
            scales = chunk.new_ones(len(chunk)) if scales is None else scales.to(chunk.dtype)
            term = (scales @ logits_grad).float()
            self._bias_grad = term if self._bias_grad is None else self._bias_grad + term

    def gradients(self) -> list[Tensor | None]:
        """Of the weight and the bias, in fp32. A frozen one has none."""
        both = (self._weight_grad, self._bias_grad)
        return [None if each is None else each[: self.entries] for each in both]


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
        projection, parts = _Projection(hidden, weight, bias), []
        for chunk, wanted in vocabulary.chunks(hidden, targets):
            scores = _tempered(projection.logits(chunk), vocabulary.softcap, temperature)
            scores[:, projection.entries :] = PADDING_SCORE
            places, is_here = find_targets(wanted, projection.entries)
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
        projection, hidden_grad = _Projection(hidden, weight, bias), torch.empty_like(hidden)
        for chunk, wanted, known, incoming, rows in vocabulary.chunks(
            hidden, targets, moments, moments_grad, hidden_grad
        ):
            scores = _tempered(projection.logits(chunk), vocabulary.softcap, temperature)
            slope = (
                vocabulary.softcap and 1 - (scores * (temperature / vocabulary.softcap)).square()
            )
            factor = incoming[:, 1:2]
            if known.shape[1] == 3:
                factor = (scores + (1 - known[:, 2:])).mul_(incoming[:, 2:]).add_(factor)
            scores[:, projection.entries :] = PADDING_SCORE
            places, is_here = find_targets(wanted, projection.entries)
            gradient = torch.softmax(scores, 1, out=scores).mul_(factor)
            gradient.scatter_add_(1, places, incoming[:, :1] * is_here)
            gradient = (gradient if slope is None else gradient.mul_(slope)).to(chunk.dtype)
            scale = torch.full_like(known[:, 0], 1 / temperature)
            projection.add_gradients(ctx, gradient, scale, chunk, into=rows)
            del scores, gradient, factor
        return hidden_grad, *projection.gradients(), None, None, None, None


def _tempered(logits: Tensor, softcap: float | None, temperature: float) -> Tensor:
    scores = softcapped(logits.float(), softcap)
    return scores if temperature == 1 else scores.div_(temperature)


class CrossEntropy(torch.autograd.Function):
    """Forms the gradients while each chunk's logits are at hand, so none is computed twice.

    The vocabulary's `loss_kernel` decides the loss, and what a row of the `targets` is.
    """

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
        projection, hidden_grad = _Projection(hidden, weight, bias), torch.empty_like(hidden)
        settings = projection.entries, vocabulary.softcap, vocabulary.holders
        for chunk, wanted, scale, rows in vocabulary.chunks(hidden, targets, scales, hidden_grad):
            loss = vocabulary.loss_kernel(projection.logits(chunk), wanted, scale, *settings)
            total += loss.total
            projection.add_gradients(ctx, loss.logits_grad, loss.row_scales, chunk, into=rows)
            del loss  # Or two chunks would be alive at once.
        ctx.gradients = [hidden_grad, *projection.gradients()]
        ctx.dtypes = [None if each is None else each.dtype for each in (hidden, weight, bias)]
        return total

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor) -> tuple[Tensor | None, ...]:
        # A zero-bubble pipeline comes here twice: for the inputs, and later for the weights.
        comes_again = torch._C._autograd._get_current_graph_task_keep_graph()

        def scaled(gradient: Tensor | None, dtype: torch.dtype) -> Tensor | None:
            if gradient is None:
                return None
            if gradient.dtype == dtype and not comes_again:
                return gradient.mul_(total_grad)
            # Autograd would cast it to the input's precision in a pass of its own.
            return torch.mul(gradient, total_grad, out=torch.empty_like(gradient, dtype=dtype))

        gradients = list(map(scaled, ctx.gradients, ctx.dtypes))
        if not comes_again:
            del ctx.gradients  # Autograd adopts a gradient that nothing else holds.
        return *gradients, None, None, None


def total_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    scales: Tensor,
    vocabulary: Vocabulary,
) -> Tensor:
    """What `CrossEntropy` gives, without the matmuls of its gradients."""
    total = hidden.new_zeros((), dtype=torch.float32)
    projection = _Projection(hidden, weight, bias)
    settings = projection.entries, vocabulary.softcap, vocabulary.holders
    for chunk, wanted, scale in vocabulary.chunks(hidden, targets, scales):
        total += vocabulary.loss_kernel(projection.logits(chunk), wanted, scale, *settings).total
    return total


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
