"""Learned paths from a token straight into a block, past the blocks before it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.roles import Role
from bytelatent.core.shards import compute_weight
from bytelatent.models.config import ModelConfig
from bytelatent.models.initial_values import Constant, TruncatedNormal
from bytelatent.models.ops.kernels import Attend

_GATE_INPUTS = 12  # A gate reads only so many of the stream's channels, which makes it cheap.


class ShortcutInputs(NamedTuple):
    tokens: Tensor
    """[rows, length], of the places for which this rank has queries."""
    embeddings: Tensor | None
    """The stream as it was before the first block, if the blocks add it."""


class ResidualScalars(nn.Module):
    """stream -> r * stream + c * embeddings, as in https://github.com/karpathy/nanochat."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.stream = nn.Parameter(torch.empty(1))
        self.embeddings = nn.Parameter(torch.empty(1))
        depth = layer / max(1, config.n_layers - 1)
        self.initial = {
            "stream": Constant(1.15 - 0.10 * depth),
            "embeddings": Constant(0.20 - 0.15 * depth),
        }

    def forward(self, x: Tensor, embeddings: Tensor) -> Tensor:
        of_stream = compute_weight(self.stream).to(x.dtype)
        of_embeddings = compute_weight(self.embeddings).to(x.dtype)
        return of_stream * x + of_embeddings * embeddings


class ValueEmbedding(nn.Module):
    """Adds a table's row for each token to attention's values, through a gate for each head.

    It grew out of value residuals (https://arxiv.org/abs/2410.17897).
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.vocab_size is not None
        width = config.kv_heads * config.head_width
        self.table = nn.Parameter(torch.empty(config.vocab_size, width))
        self.gate = nn.Parameter(torch.empty(config.kv_heads, min(_GATE_INPUTS, config.dim)))
        self.initial = {"table": TruncatedNormal(config.dim**-0.5), "gate": Constant(0.0)}
        self.roles = {"table": Role("embedding"), "gate": Role("other")}
        self.shard_dims = {"table": 1, "gate": 0}

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        """The normed stream [rows, length, dim] -> [rows, length, KV heads, head width]."""
        weights = compute_weight(self.gate)
        gates = 3 * F.linear(x[..., : weights.shape[1]], weights).sigmoid()  # [rows, length, heads]
        rows = F.embedding(tokens, compute_weight(self.table)).to(gates.dtype)
        return gates[..., None] * rows.unflatten(-1, (len(weights), -1))


def adding_to_values(attend: Attend, added: Tensor) -> Attend:
    """Any attention hands its values to `attend`, so this serves a user's own too."""

    def attend_with_added(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend(query, key, value + added.to(value.dtype))

    return attend_with_added
