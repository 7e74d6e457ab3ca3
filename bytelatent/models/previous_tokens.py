"""What the embedding of a token takes from the token before it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.masks import MaskSpec
from bytelatent.core.roles import Role
from bytelatent.core.shards import compute_weight
from bytelatent.models.caches.cache import Cache
from bytelatent.models.config import ModelConfig
from bytelatent.models.initial_values import Constant
from bytelatent.models.layers import Embedding
from bytelatent.models.mixers.mixer import starts_in

_GATE_INPUTS = 24
_HASH_FACTORS, _HASH_PRIME = (1_103_515_245, 1_664_525_011), 2**31 - 1
_BEFORE_THE_LAYERS = -1  # The cache keeps each row's last token as the state of this layer.


class PreviousTokens(NamedTuple):
    """Both are [rows, length]."""

    ids: Tensor
    exist: Tensor
    """False at the first token of a row or a document, where the id means nothing."""


def previous_tokens(tokens: Tensor, mask: MaskSpec, cache: Cache | None) -> PreviousTokens:
    """For each token, the last one before it that it may attend to."""
    if cache is not None:
        ids = cache.carry_state(_BEFORE_THE_LAYERS, _shifted, tokens)
        return PreviousTokens(ids, exist=mask.positions > 0)

    ids = tokens.roll(1, dims=1)
    if (branches := mask.branch_ids) is not None:
        # A branch goes on from the end of the prefix, and not from the branch before it.
        places = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        end_of_prefix = places.where(branches == 0, 0).cummax(dim=1).values
        begins_branch = (branches != 0) & (branches != branches.roll(1, dims=1))
        ids = torch.where(begins_branch, tokens.gather(1, end_of_prefix), ids)
    return PreviousTokens(ids, exist=(mask.positions > 0) & ~starts_in(mask))


def _shifted(last: Tensor | None, new: Tensor) -> tuple[Tensor, Tensor]:
    before = new[:, :1] if last is None else last
    return torch.cat([before, new[:, :-1]], dim=1), new[:, -1:].clone()


class Smear(nn.Module):
    """e[t] -> e[t] + s * sigmoid(w . e[t]) * e[t - 1].

    From https://github.com/KellerJordan/modded-nanogpt. It spares attention a head that would
    only look one token back.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.strength = nn.Parameter(torch.empty(1))
        self.gate = nn.Parameter(torch.empty(1, min(_GATE_INPUTS, config.dim)))
        self.initial = {"strength": Constant(0.0), "gate": Constant(0.0)}
        self.roles = {"gate": Role("other")}

    def forward(self, x: Tensor, previous: Tensor, exist: Tensor) -> Tensor:
        """Both embeddings are [rows, length, dim], and `exist` is [rows, length]."""
        weights = compute_weight(self.gate)
        gate = F.linear(x[..., : weights.shape[1]], weights).sigmoid()  # [rows, length, 1]
        share = compute_weight(self.strength) * gate * exist[..., None]
        return torch.addcmul(x, share.to(x.dtype), previous)


class BigramEmbedding(Embedding):
    """A row for each hash of two tokens (https://arxiv.org/abs/2207.06366). All start at zero."""

    def __init__(self, config: ModelConfig, entries: int) -> None:
        super().__init__(config, entries, is_sharded=True)
        self.initial["weight"] = Constant(0.0)

    def hashes(self, tokens: Tensor, previous: PreviousTokens) -> Tensor:
        """[rows, length]. Checkpoints rely on this function."""
        first = torch.where(previous.exist, previous.ids + 1, 0)
        mixed = (first * _HASH_FACTORS[0] + tokens * _HASH_FACTORS[1]) % _HASH_PRIME
        return mixed % len(self.weight)
