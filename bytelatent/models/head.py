"""The vocabulary head. It works in chunks, since all logits would dwarf the other activations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bytelatent.core.precision import to_compute_dtype
from bytelatent.models.kernels import softcapped
from bytelatent.models.matmul import linear

# Logits in a chunk: the fewest at which the matmuls still run at full speed.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}

LossKernel = Callable[[Tensor, Tensor, float | None], tuple[Tensor, Tensor]]


def loss_and_gradient(
    logits: Tensor, targets: Tensor, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy [n], and its gradient [n, vocabulary]. May overwrite `logits`."""
    scores, targets = softcapped(logits.float(), softcap), targets[:, None]
    slope = None if softcap is None else 1 - (scores / softcap).square()
    below_top = scores.amax(1) - scores.gather(1, targets).squeeze(1)
    probabilities = torch.softmax(scores, 1, out=scores)
    # By way of the likeliest token, whose probability cannot underflow as the target's can.
    losses = below_top - probabilities.amax(1).log()
    gradient = probabilities.scatter_(1, targets, probabilities.gather(1, targets) - 1)
    return losses, (gradient if slope is None else gradient.mul_(slope)).to(logits.dtype)


@dataclass(frozen=True)
class VocabularyHead:
    """A view of a weight [vocabulary, dim] that another module owns, so tying needs no care."""

    weight: Tensor
    bias: Tensor | None = None
    softcap: float | None = None
    loss_kernel: LossKernel = loss_and_gradient

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., dim] -> [..., vocabulary] in fp32, all at once."""
        return softcapped(linear(hidden, self.weight, self.bias).float(), self.softcap)

    def cross_entropy(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return -(self.log_probs(hidden, targets) * weights).sum()
        hidden = to_compute_dtype(hidden)
        return _CrossEntropy.apply(hidden, self.weight, self.bias, targets, weights, self)

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        def of_chunk(hidden: Tensor, targets: Tensor) -> Tensor:
            return -F.cross_entropy(self.logits(hidden), targets, reduction="none")

        chunks = _chunks(self.weight, hidden, targets)
        return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])

    @torch.no_grad()
    def judge(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """[n] twice: each target's log-probability, and whether it is the likeliest token."""
        log_probs, is_greedy = [], []
        for chunk, wanted in _chunks(self.weight, hidden, targets):
            logits = self.logits(chunk)
            log_probs.append(-F.cross_entropy(logits, wanted, reduction="none"))
            is_greedy.append(logits.argmax(1) == wanted)
        return torch.cat(log_probs), torch.cat(is_greedy)


def _chunks(weight: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Splits into chunks of even size. Empty tensors give one empty chunk."""
    budget = CHUNK_LOGITS["cuda" if weight.is_cuda else "cpu"]
    count = max(1, -(-len(tensors[0]) // max(1, budget // len(weight))))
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
        chunks = _chunks(weight, hidden, targets, scales, hidden_grad)
        for chunk, wanted, scale, chunk_grad in chunks:
            losses, logits_grad = head.loss_kernel(
                F.linear(chunk, matrix, bias), wanted, head.softcap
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
        gradients = [None if each is None else each.mul_(total_grad) for each in ctx.gradients]
        del ctx.gradients  # autograd adopts a gradient that nothing else holds, and copies others
        return *gradients, None, None, None
