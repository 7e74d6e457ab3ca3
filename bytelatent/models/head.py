"""The heads: views of weights that the decoder owns, so that tying needs no care."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bytelatent.core.batch import SoftTargets
from bytelatent.core.errors import UserError
from bytelatent.core.groups import ALONE, Group
from bytelatent.core.precision import to_compute_dtype
from bytelatent.core.schema import Divergence
from bytelatent.core.transfers import to_device
from bytelatent.models.ops.chunked import (
    CrossEntropy,
    Mixed,
    Moments,
    Vocabulary,
    aligned,
    total_loss,
)
from bytelatent.models.ops.cross_entropy import find_targets
from bytelatent.models.ops.divergence import DivergenceKernel
from bytelatent.models.ops.kernels import softcapped
from bytelatent.models.ops.matmul import linear

_ROWS_WORTH_ALIGNING = 512


class Prediction(NamedTuple):
    """Of a token after the next one."""

    hidden: Tensor
    """[rows, length, dim]."""
    weight: Tensor | None = None
    """Of its own head, if it has one."""


@dataclass(frozen=True)
class ValueHead:
    weight: Tensor

    def values(self, hidden: Tensor) -> Tensor:
        """In fp32, since a reward's small differences are all that counts."""
        return (hidden.float() * self.weight.float()).sum(-1)


@dataclass(frozen=True)
class VocabularyHead:
    """If it is split, all ranks make the same calls and get the same, whole results."""

    weight: Tensor
    """This rank's rows of [vocabulary, dim]."""
    bias: Tensor | None
    vocabulary: Vocabulary
    sharers: Group = ALONE
    """Ranks that hold the same rows, and each take some of the tokens."""
    value_head: ValueHead | None = None
    embedding: Tensor | None = None
    """The same rows of the input's table, if the model conditions on its own predictions."""
    further: Sequence[Prediction] = ()
    """In training, one for each token after the next that the model predicts."""

    def with_weight(self, weight: Tensor | None) -> "VocabularyHead":
        return self if weight is None else replace(self, weight=weight, bias=None)

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., dim] -> [..., vocabulary] in fp32, all at once."""
        weight, bias = self.weight, self.bias
        # With few rows the matmul is bound by reading the weight, which a copy would do again.
        if hidden.shape[:-1].numel() >= _ROWS_WORTH_ALIGNING:
            weight, bias = aligned(weight, bias)
        own = linear(hidden, weight, bias)[..., : len(self.weight)]
        own = softcapped(own.float(), self.vocabulary.softcap)
        return self.vocabulary.holders.gather(own, -1, self.vocabulary.size)

    def logits_of(self, hidden: Tensor, tokens: Sequence[int]) -> Tensor:
        ids = self.vocabulary.local(to_device(torch.as_tensor(tokens), hidden.device))
        places, is_here = find_targets(ids, len(self.weight))
        bias = None if self.bias is None else self.bias[places[:, 0]]
        own = F.linear(hidden, self.weight[places[:, 0]], bias).float() * is_here.T
        return softcapped(self.vocabulary.holders.sum(own), self.vocabulary.softcap)

    def cross_entropy(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return -(self.log_probs(hidden, targets) * weights).sum()
        own = (*self._own(hidden, targets), self.sharers.own(weights))
        total = CrossEntropy.apply(own[0], self.weight, self.bias, *own[1:], self.vocabulary)
        return self.sharers.sum(self.vocabulary.holders.sum(total))

    def divergence(
        self,
        hidden: Tensor,
        targets: SoftTargets,
        weights: Tensor,
        kind: Divergence = "forward_kl",
        temperature: float = 1.0,
        beta: float = 0.5,
    ) -> Tensor:
        holders, own = self.vocabulary.holders, self.sharers.own
        first_id = holders.span(self.vocabulary.size).start
        shared_entries = min(max(0, targets.vocab_size - first_id), len(self.weight))
        weight, bias = aligned(targets.weight, targets.bias)
        kernel = DivergenceKernel(
            weight, bias, targets.softcap, shared_entries, kind, temperature, beta
        )
        vocabulary = replace(self.vocabulary, loss_kernel=kernel)
        states = to_compute_dtype(own(hidden))
        operands = (states, self.weight, self.bias, own(targets.hidden), own(weights), vocabulary)
        total = CrossEntropy.apply(*operands) if torch.is_grad_enabled() else total_loss(*operands)
        return self.sharers.sum(holders.sum(total))

    def log_probs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        wanted, totals = self._moments(hidden, targets, temperature, with_mean=False)
        return wanted.sum(1) - totals.logsumexp(1)

    def log_probs_and_normalizers(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        wanted, totals = self._moments(hidden, targets, 1.0, with_mean=False)
        log_normalizers = totals.logsumexp(1)
        return wanted.sum(1) - log_normalizers, log_normalizers

    def log_probs_and_entropies(
        self, hidden: Tensor, targets: Tensor, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        wanted, totals, means = self._moments(hidden, targets, temperature, with_mean=True)
        total = totals.logsumexp(1)
        return wanted.sum(1) - total, total - (totals.softmax(1) * means).sum(1)

    def values(self, hidden: Tensor) -> Tensor:
        if self.value_head is None:
            raise UserError("This model has no value head. Set model.heads=both.")
        return self.value_head.values(hidden)

    @torch.no_grad()
    def judge(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """[n] twice: each target's log-probability, and whether it is the likeliest token."""
        log_probs, is_greedy = [], []
        for chunk, wanted in self.vocabulary.chunks(hidden, targets):
            logits = self.logits(chunk)
            log_probs.append(-F.cross_entropy(logits, wanted, reduction="none"))
            is_greedy.append(logits.argmax(1) == wanted)
        return torch.cat(log_probs), torch.cat(is_greedy)

    def expected_embeddings(self, hidden: Tensor) -> Tensor:
        """[n, dim] -> [n, dim], under the predicted distributions. Only the table learns by it."""
        assert self.embedding is not None
        holders = self.vocabulary.holders

        def shares() -> Iterator[Tensor]:
            for (chunk,) in self.vocabulary.chunks(to_compute_dtype(hidden.detach())):
                logits = self.logits(chunk)
                yield holders.own(torch.softmax(logits, 1, out=logits), 1).to(chunk.dtype)

        return holders.sum(Mixed.apply(self.embedding, shares))

    def embed(self, shares: Tensor) -> Tensor:
        """The same for given distributions, [n, vocabulary]."""
        assert self.embedding is not None
        holders = self.vocabulary.holders
        return holders.sum(holders.own(shares, 1).to(self.embedding.dtype) @ self.embedding)

    def _own(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        own = self.sharers.own
        return to_compute_dtype(own(hidden)), self.vocabulary.local(own(targets))

    def _moments(
        self, hidden: Tensor, targets: Tensor, temperature: float, with_mean: bool
    ) -> tuple[Tensor, ...]:
        """Each [n, holders]. Of a holder's logits: the target's or 0, the log of the sum of their
        exponentials, and their expected value."""
        states, wanted = self._own(hidden, targets)
        own = Moments.apply(
            states, self.weight, self.bias, wanted, self.vocabulary, temperature, with_mean
        )
        by_holder = self.vocabulary.holders.gather(own[:, None], 1)
        return self.sharers.gather(by_holder, 0, len(targets)).unbind(2)
