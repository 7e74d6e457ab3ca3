"""Speculative sampling (https://arxiv.org/abs/2211.17192): which drafts stay, and what follows.

The tokens that come out have the distribution that the trunk alone would give them, however good
or bad the drafts are.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bytelatent.generation.config import Sampling
from bytelatent.generation.sampling import distribution, draw, draws_by_race, race


class Draft(NamedTuple):
    token: Tensor
    """[rows]."""
    chances: Tensor | None
    """[rows, vocabulary], by which it was sampled. None if it is the likeliest."""

    def of_rows(self, rows: Tensor) -> "Draft":
        return Draft(self.token[rows], None if self.chances is None else self.chances[rows])


@dataclass
class Sampler:
    sampling: Sampling
    streams: list[random.Random]
    """Each row's own, so that batching changes no sample."""
    vocab_size: int | None

    def draft(self, logits: Tensor) -> Draft:
        """From [rows, vocabulary]."""
        logits = logits[:, : self.vocab_size]
        if self.sampling.temperature == 0:
            return Draft(logits.argmax(-1), None)
        chances = distribution(logits, self.sampling)
        return Draft(self._sample(chances), chances)

    def judge(self, logits: Tensor, drafts: Sequence[Draft]) -> tuple[Tensor, Tensor]:
        """`logits` [rows, drafts + 1, vocabulary] are the trunk's, for each draft and one more.

        Returns the number of each row's drafts that are accepted, and the token after those.
        """
        logits = logits[..., : self.vocab_size]
        rows = torch.arange(len(logits), device=logits.device)
        drafted = torch.stack([draft.token for draft in drafts], dim=1)  # [rows, drafts]
        if self.sampling.temperature == 0:
            likeliest = logits.argmax(-1)
            accepted = (likeliest[:, :-1] == drafted).cumprod(1).sum(1)
            return accepted, likeliest[rows, accepted]

        trunks = distribution(logits, self.sampling)
        theirs = torch.stack([each.chances for each in drafts if each.chances is not None], dim=1)
        p, q = (each.gather(2, drafted[..., None])[..., 0] for each in (trunks, theirs))
        accepted = (draw(self.streams, logits.device, len(drafts)) * q < p).cumprod(1).sum(1)
        # After a rejection comes what the draft gave too little chance. After the last draft there
        # is none to subtract.
        wanted = trunks[rows, accepted]
        lacking = (wanted - F.pad(theirs, (0, 0, 0, 1))[rows, accepted]).clamp(min=0)
        lacks_nothing = lacking.sum(1, keepdim=True) == 0  # Only rounding rejects such a draft.
        return accepted, self._sample(wanted.where(lacks_nothing, lacking))

    def _sample(self, weights: Tensor) -> Tensor:
        """[rows, vocabulary] -> [rows]. A token whose weight is 0 is never taken."""
        if draws_by_race(self.sampling, weights.shape[1]):
            return race(weights, self.streams)
        cumulative = weights.double().cumsum(1)
        reach = (1 - draw(self.streams, weights.device)).clamp(min=2**-24) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, reach).squeeze(1)
