"""The one decoder."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.masks import MaskSpec
from bytelatent.models import kernels
from bytelatent.models.attention import GroupedQueryAttention, KeysAndValues
from bytelatent.models.cache import KVCache
from bytelatent.models.config import ModelConfig
from bytelatent.models.head import LossKernel, VocabularyHead, loss_and_gradient
from bytelatent.models.initial_values import Constant
from bytelatent.models.layers import Embedding, FeedForward, Linear, Norm, optional_norm
from bytelatent.models.positions import Rotation, rotation

Result = TypeVar("Result")


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.window = config.window_of(layer)
        self.lends_keys = config.borrows_keys(layer + 1)
        self.dropout = config.residual_dropout or 0.0
        self.branch_scale = (
            config.depth_multiplier and config.depth_multiplier / config.n_layers**0.5
        )
        self.attention_norm = Norm(config, config.dim)
        self.attention = GroupedQueryAttention(config, layer)
        self.attention_post_norm = optional_norm(config, config.dim, config.post_norms)
        self.feed_forward_norm = Norm(config, config.dim)
        self.feed_forward = FeedForward(config)
        self.feed_forward_post_norm = optional_norm(config, config.dim, config.post_norms)

    def forward(
        self,
        x: Tensor,
        rotation: Rotation | None,
        attend: kernels.Attend,
        borrowed: KeysAndValues | None,
    ) -> tuple[Tensor, KeysAndValues | None]:
        """Returns the stream [rows, length, dim], and the keys and values that it lends on."""
        attended, keys = self.attention(self.attention_norm(x), rotation, attend, borrowed)
        x = self._add(x, self.attention_post_norm(attended))
        x = self._add(x, self.feed_forward_post_norm(self.feed_forward(self.feed_forward_norm(x))))
        return x, keys if self.lends_keys else None

    def _add(self, x: Tensor, branch: Tensor) -> Tensor:
        if self.training and self.dropout:
            branch = F.dropout(branch, self.dropout)
        return x + (branch * self.branch_scale if self.branch_scale else branch)


class Decoder(nn.Module):
    """Its parameters start empty, to be filled from a `WeightSource` or a checkpoint."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if (vocab_size := config.vocab_size) is None:
            raise ValueError("A decoder needs model.vocab_size.")
        self.config = config
        self.embedding = Embedding(config, vocab_size)
        is_learned = config.positions == "learned"
        self.position_embedding = Embedding(config, config.context_length) if is_learned else None
        self.embedding_norm = optional_norm(config, config.dim, config.embedding_norm)
        # Keyed by global index, so that parameter names survive any split of the layers.
        self.layers = nn.ModuleDict({str(i): Block(config, i) for i in range(config.n_layers)})
        self.norm = Norm(config, config.dim)
        self.output = None if config.weight_tying else Linear(config, config.dim, vocab_size, False)
        self.logit_bias = nn.Parameter(torch.empty(vocab_size)) if config.logit_bias else None
        self.initial = {"logit_bias": Constant(0.0)}
        self.loss_kernel: LossKernel = loss_and_gradient

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    @property
    def blocks(self) -> dict[int, Block]:
        return {int(i): block for i, block in self.layers.items() if isinstance(block, Block)}

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        read: Callable[[VocabularyHead, Tensor], Result],
        *,
        segment_ids: Tensor | None = None,
        branch_ids: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> Result:
        """Runs [rows, length] tokens and returns `read(head, hidden states [rows, length, dim])`.

        `read` is called in here because a sharded head's weight is whole only during this call.
        """
        config, scores = self.config, kernels.Scores.of(self.config, tokens.device, self.training)
        attends: dict[int | None, kernels.Attend] = {}

        def attend_for(layer: int, window: int | None) -> kernels.Attend:
            if cache is not None:  # a layer that borrows keys shares their place in the cache
                return cache.attend(layer - config.borrows_keys(layer), window, scores)
            if window not in attends:
                mask = MaskSpec(positions, segment_ids, branch_ids, window)
                attends[window] = kernels.lower(mask, scores, config)
            return attends[window]

        angles = rotation(config, positions)
        x, lent = self._embed(tokens, positions), None
        for layer, block in self.blocks.items():
            x, lent = block(x, angles, attend_for(layer, block.window), lent)
        hidden = self.norm(x)
        bias: Tensor | None = self.logit_bias
        if config.logit_multiplier != 1:  # cheaper here than on the logits
            hidden = hidden * config.logit_multiplier
            bias = None if bias is None else bias * config.logit_multiplier
        weight = (self.output or self.embedding).weight
        return read(VocabularyHead(weight, bias, config.logit_softcap, self.loss_kernel), hidden)

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.embedding(tokens)
        if self.config.embedding_scale != 1:
            x = x * self.config.embedding_scale
        if self.position_embedding is not None:
            x = x + self.position_embedding(positions)
        return F.dropout(
            self.embedding_norm(x), self.config.embedding_dropout or 0.0, self.training
        )

    def flops_per_token(self, length: int) -> float:
        """Of the forward and backward matmuls, counting only the scores that causality keeps."""
        config = self.config
        matrices = sum(p.numel() for p in self.layers.parameters() if p.ndim > 1)
        head = self.embedding.weight.numel()
        windows = [min(block.window or length, length) for block in self.blocks.values()]
        keys_seen = sum(window - window**2 / (2 * length) for window in windows)
        return 6 * (matrices + head) + 12 * config.n_heads * config.head_width * keys_seen


def parameter_shapes(config: ModelConfig) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: parameter.shape for name, parameter in Decoder(config).named_parameters()}
