"""The vocabulary head. It works in chunks, since all logits would dwarf the other activations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bytelatent.core.groups import ALONE, Group
from bytelatent.core.precision import to_compute_dtype
from bytelatent.models.kernels import softcapped
from bytelatent.models.matmul import linear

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
    scores = softcapped(logits.float(), softcap)
    slope = None if softcap is None else 1 - (scores / softcap).square()
    places, is_here = _find(targets, scores)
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


def _find(targets: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """[n, 1] twice: a place among the logits, and 1.0 where that is the target's."""
    places = targets.clamp(0, logits.shape[1] - 1)
    return places[:, None], (places == targets).float()[:, None]


@dataclass(frozen=True)
class HeadSplit:
    vocab_size: int
    vocabulary: Group = ALONE
    """Ranks that each hold some rows of the weight."""
    tokens: Group = ALONE
    """Ranks that hold the same rows, and each take some of the tokens."""


@dataclass(frozen=True)
class VocabularyHead:
    """A view of a weight [vocabulary, dim] that another module owns, so tying needs no care.

    If it is split, all ranks make the same calls and get the same, whole results.
    """

    weight: Tensor
    bias: Tensor | None = None
    softcap: float | None = None
    loss_kernel: LossKernel = loss_and_gradient
    split: HeadSplit | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., dim] -> [..., vocabulary] in fp32, all at once."""
        return self._split.vocabulary.gather(self._own_logits(hidden), -1, self._split.vocab_size)

    def cross_entropy(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return -(self.log_probs(hidden, targets) * weights).sum()
        split = self._split
        hidden, targets, weights = map(split.tokens.own, (hidden, self._local(targets), weights))
        total = _CrossEntropy.apply(
            to_compute_dtype(hidden), self.weight, self.bias, targets, weights, self
        )
        return split.tokens.sum(split.vocabulary.sum(total))

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        split = self._split

        def of_chunk(hidden: Tensor, targets: Tensor) -> Tensor:
            """[n, 1, 2]: the target's logit if it is here, and the log of the sum over all here."""
            logits = self._own_logits(hidden)
            places, is_here = _find(targets, logits)
            parts = (logits.gather(1, places) * is_here, logits.logsumexp(1, keepdim=True))
            return torch.stack(parts, dim=2)

        chunks = self._chunks(*map(split.tokens.own, (hidden, self._local(targets))))
        parts = torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])
        wanted, totals = split.vocabulary.gather(parts, 1).unbind(2)
        return split.tokens.gather(wanted.sum(1) - totals.logsumexp(1), 0, len(targets))

    @torch.no_grad()
    def judge(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """[n] twice: each target's log-probability, and whether it is the likeliest token."""
        log_probs, is_greedy = [], []
        for chunk, wanted in self._chunks(hidden, targets):
            logits = self.logits(chunk)
            log_probs.append(-F.cross_entropy(logits, wanted, reduction="none"))
            is_greedy.append(logits.argmax(1) == wanted)
        return torch.cat(log_probs), torch.cat(is_greedy)

    @property
    def _split(self) -> HeadSplit:
        return self.split or HeadSplit(len(self.weight))

    def _own_logits(self, hidden: Tensor) -> Tensor:
        return softcapped(linear(hidden, self.weight, self.bias).float(), self.softcap)

    def _local(self, targets: Tensor) -> Tensor:
        return targets - self._split.vocabulary.span(self._split.vocab_size).start

    def _chunks(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Of even size, and the same on all ranks. Empty tensors give one empty chunk."""
        budget = CHUNK_LOGITS["cuda" if self.weight.is_cuda else "cpu"]
        entries = -(-self._split.vocab_size // self._split.vocabulary.size)
        count = max(1, -(-len(tensors[0]) // max(1, budget // entries)))
        return zip(*(tensor.chunk(count) for tensor in tensors), strict=True)


class _CrossEntropy(torch.autograd.Function):
    """Forms the gradients while each chunk's logits are at hand, so none is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scales: Tensor,
        head: VocabularyHead,
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        bias_grad = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        matrix = weight.to(hidden.dtype)
        for chunk, wanted, scale, chunk_grad in head._chunks(hidden, targets, scales, hidden_grad):
            losses, logits_grad = head.loss_kernel(
                F.linear(chunk, matrix, bias), wanted, head.softcap, head._split.vocabulary
            )
            total += (losses * scale).sum()
            chunk_grad.copy_((logits_grad @ matrix) * scale[:, None])
            scaled = (chunk * scale[:, None]).to(chunk.dtype)
            if chunk.dtype == weight_grad.dtype:
                weight_grad.addmm_(logits_grad.T, scaled)
            else:
                weight_grad += logits_grad.T @ scaled
            if bias_grad is not None:
                bias_grad += scale.to(chunk.dtype) @ logits_grad
            del logits_grad  # or two chunks would be alive at once
        ctx.gradients = hidden_grad, weight_grad, bias_grad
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
