"""The divergence of a chunk of logits from another model's, with its gradient.

p is the target distribution and q the model's own. A chunk is large, so each function works in
place as far as it can.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bytelatent.core.groups import Group
from bytelatent.core.schema import Divergence
from bytelatent.models.ops.cross_entropy import PADDING_SCORE, ChunkLoss
from bytelatent.models.ops.products import linear


@dataclass(frozen=True)
class DivergenceKernel:
    """A `LossKernel` whose targets are the other model's hidden states, [n, its dim]."""

    weight: Tensor
    """[columns, its dim]: the rows of its head for the tokens that this rank holds."""
    bias: Tensor | None
    softcap: float | None
    shared_entries: int
    """The leading columns that both models have. Both distributions are over those alone."""
    kind: Divergence
    temperature: float
    beta: float

    def __call__(
        self,
        logits: Tensor,
        targets: Tensor,
        weights: Tensor,
        entries: int,
        softcap: float | None,
        holders: Group,
    ) -> ChunkLoss:
        """It overwrites the logits."""
        own_scores = _softcap_in_place(logits.float(), softcap)  # [n, columns]
        slope = None if softcap is None else (own_scores / softcap).square_().neg_().add_(1)
        log_q = self._log_probs_in_place(own_scores, holders)
        target_scores = linear(targets, self.weight, self.bias).float()
        log_p = self._log_probs_in_place(_softcap_in_place(target_scores, self.softcap), holders)

        if self.kind == "forward_kl":
            losses, gradient = _forward_kl(log_p, log_q)
        elif self.kind == "reverse_kl":
            losses, gradient = _reverse_kl(log_p, log_q, holders)
        else:
            losses, gradient = _jensen_shannon(log_p, log_q, self.beta, holders)
        if slope is not None:
            gradient.mul_(slope)
        # The factors are left to the caller, who has smaller tensors to multiply.
        row_scales = weights / self.temperature
        return ChunkLoss((losses * weights).sum(), gradient.to(logits.dtype), row_scales)

    def _log_probs_in_place(self, scores: Tensor, holders: Group) -> Tensor:
        if self.temperature != 1:
            scores.div_(self.temperature)
        scores[:, self.shared_entries :] = PADDING_SCORE
        if holders.size == 1:
            return torch.log_softmax(scores, 1, out=scores)
        # The largest score comes off first, or the normalizer would be rounded at its size.
        top = holders.gather(scores.amax(1, keepdim=True), 1).amax(1, keepdim=True)
        total = holders.sum(scores.sub_(top).exp().sum(1, keepdim=True))
        return scores.sub_(total.log())


def _softcap_in_place(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else logits.div_(softcap).tanh_().mul_(softcap)


# Each of these returns this rank's term of every row's divergence, [n], and the whole
# divergence's gradient by this rank's scores, [n, columns].


def _forward_kl(log_p: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor]:
    """KL(p, q), whose gradient is q - p."""
    p = log_p.exp()
    losses = log_p.sub_(log_q).mul_(p).sum(1)
    return losses, log_q.exp_().sub_(p)


def _reverse_kl(log_p: Tensor, log_q: Tensor, holders: Group) -> tuple[Tensor, Tensor]:
    """KL(q, p), whose gradient is q (log q - log p - KL)."""
    log_ratios = torch.sub(log_q, log_p, out=log_p)
    q = log_q.exp_()
    terms = log_ratios.mul_(q)
    losses = terms.sum(1)
    return losses, terms.addcmul_(q, holders.sum(losses)[:, None], value=-1)


def _jensen_shannon(
    log_p: Tensor, log_q: Tensor, beta: float, holders: Group
) -> tuple[Tensor, Tensor]:
    """beta KL(p, m) + (1 - beta) KL(q, m), for the mixture m = beta p + (1 - beta) q.

    What flows through m cancels, so the gradient is that of the second term with m held still.
    """
    log_m = log_p + math.log(beta / (1 - beta))
    torch.logaddexp(log_m, log_q, out=log_m).add_(math.log(1 - beta))
    log_ratios = log_p - log_m
    target_losses = log_ratios.mul_(log_p.exp_()).sum(1)
    del log_ratios
    own_losses, gradient = _reverse_kl(log_m, log_q, holders)
    return beta * target_losses + (1 - beta) * own_losses, gradient.mul_(1 - beta)
