"""The one decoder."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from bytelatent.core.masks import MaskSpec
from bytelatent.models import kernels
from bytelatent.models.attention import GroupedQueryAttention
from bytelatent.models.cache import KVCache
from bytelatent.models.config import ModelConfig
from bytelatent.models.head import LossKernel, VocabularyHead, loss_and_gradient
from bytelatent.models.layers import Embedding, GatedFeedForward, Linear, RMSNorm
from bytelatent.models.rope import Rotation, rotation

Result = TypeVar("Result")


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.window = config.sliding_window
        self.attention_norm = RMSNorm(config.dim, config.norm_eps)
        self.attention = GroupedQueryAttention(config)
        self.feed_forward_norm = RMSNorm(config.dim, config.norm_eps)
        self.feed_forward = GatedFeedForward(config)

    def forward(self, x: Tensor, rotation: Rotation, attend: kernels.Attend) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotation, attend)
        return x + self.feed_forward(self.feed_forward_norm(x))


class Decoder(nn.Module):
    """Its parameters start empty: `parallel.materialize` or a checkpoint fills them."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if config.vocab_size is None:
            raise ValueError("A decoder needs model.vocab_size.")
        self.config = config
        self.embedding = Embedding(config.vocab_size, config.dim, config.init_base_std)
        # Keyed by global index, so that parameter names survive any split of the layers.
        self.layers = nn.ModuleDict({str(i): Block(config) for i in range(config.n_layers)})
        self.norm = RMSNorm(config.dim, config.norm_eps)
        self.output = (
            None
            if config.weight_tying
            else Linear(config.dim, config.vocab_size, config.init_base_std)
        )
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
        attends: dict[int | None, kernels.Attend] = {}

        def attend_for(layer: int, window: int | None) -> kernels.Attend:
            if cache is not None:
                return cache.attend(layer, window)
            if window not in attends:
                mask = MaskSpec(positions, segment_ids, branch_ids, window)
                attends[window] = kernels.lower(mask, self.config)
            return attends[window]

        angles = rotation(self.config, positions)
        x = self.embedding(tokens)
        for layer, block in self.blocks.items():
            x = block(x, angles, attend_for(layer, block.window))
        head = VocabularyHead((self.output or self.embedding).weight, self.loss_kernel)
        return read(head, self.norm(x))

    def flops_per_token(self, length: int) -> float:
        """Of the forward and backward matmuls, counting only the scores that causality keeps."""
        config = self.config
        matrices = sum(p.numel() for p in self.layers.parameters() if p.ndim > 1)
        head = self.embedding.weight.numel()
        windows = [min(block.window or length, length) for block in self.blocks.values()]
        keys_seen = sum(window - window**2 / (2 * length) for window in windows)
        return 6 * (matrices + head) + 12 * config.n_heads * config.head_width * keys_seen
