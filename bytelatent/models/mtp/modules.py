"""What predicts the tokens after the next one: in training for a loss, and in generation as drafts.

Both kinds start from the trunk's final hidden states, after its norm.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bytelatent.core.built_ins import LAYERS
from bytelatent.core.masks import MaskSpec
from bytelatent.core.shards import compute_weight
from bytelatent.models.attention_context import AttentionContext
from bytelatent.models.block import Block
from bytelatent.models.config import ModelConfig
from bytelatent.models.decoder import Decoder
from bytelatent.models.feed_forward import TokenInfo
from bytelatent.models.flops import attention_flops, matmul_flops
from bytelatent.models.head import Prediction
from bytelatent.models.layers import Linear, OutputLayer, new_norm
from bytelatent.models.shortcuts import ShortcutInputs


class FurtherTokens(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config

    @property
    def blocks(self) -> dict[int, Block]:
        """By their numbers, which go on from the trunk's."""
        return {}

    def predict(
        self,
        model: Decoder,
        hidden: Tensor,
        tokens: Tensor,
        context: AttentionContext,
        token_info: TokenInfo | None,
    ) -> Sequence[Prediction]:
        """One for each depth. `hidden` is this rank's part, and `tokens` are whole rows."""
        raise NotImplementedError

    def flops_per_token(self, length: int, of_head: float) -> float:
        raise NotImplementedError


@LAYERS.register("parallel_mtp")
class ParallelHeads(FurtherTokens):
    """One more head for each token, as in Lingua (https://arxiv.org/abs/2404.19737)."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        assert config.vocab_size is not None
        depths = range(config.mtp.depth)
        self.heads = nn.ModuleList(OutputLayer(config, config.vocab_size) for _ in depths)

    def weights(self) -> list[Tensor]:
        return [compute_weight(weight) for weight in self.heads.parameters()]

    def predict(
        self,
        model: Decoder,
        hidden: Tensor,
        tokens: Tensor,
        context: AttentionContext,
        token_info: TokenInfo | None,
    ) -> Sequence[Prediction]:
        whole = model.whole_rows(hidden)
        return [Prediction(whole, weight) for weight in self.weights()]

    def flops_per_token(self, length: int, of_head: float) -> float:
        return matmul_flops(self, self.config)


class MtpBlock(Block):
    """Like the trunk's last block. Its input is a later token's embedding and a hidden state,
    side by side, and its output is ready for the head."""

    def __init__(self, config: ModelConfig) -> None:
        plain = {"kv_share_factor": None, "residual_scalars": False, "value_embedding_every": None}
        super().__init__(config.model_copy(update=plain), config.n_layers - 1)
        self.embedding_norm = new_norm(config, config.dim)
        self.hidden_norm = new_norm(config, config.dim)
        self.projection = Linear(config, 2 * config.dim, config.dim, bias=False, is_sharded=False)
        self.norm = new_norm(config, config.dim)

    def scaled_stream(self, x: Tensor, shortcuts: ShortcutInputs | None = None) -> Tensor:
        embedding, hidden = x.chunk(2, dim=-1)
        both = torch.cat([self.embedding_norm(embedding), self.hidden_norm(hidden)], dim=-1)
        return self.projection(both)

    def forward(self, x: Tensor, *others: Any) -> Any:
        y, keys, statistics = super().forward(x, *others)
        return self.norm(y), keys, statistics


@LAYERS.register("sequential_mtp")
class SequentialModules(FurtherTokens):
    """DeepSeek-V3's (https://arxiv.org/abs/2412.19437). The module of depth k is told the token k
    places on, and predicts the one after that. All share the trunk's embedding and head."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self._last = config.n_layers - 1
        numbers = config.mtp.layers_after(self._last)
        self.layers = nn.ModuleDict({str(number): MtpBlock(config) for number in numbers})

    @property
    def blocks(self) -> dict[int, Block]:
        return {int(n): block for n, block in self.layers.items() if isinstance(block, Block)}

    def predict(
        self,
        model: Decoder,
        hidden: Tensor,
        tokens: Tensor,
        context: AttentionContext,
        token_info: TokenInfo | None,
    ) -> Sequence[Prediction]:
        predictions = []
        for depth, layer in enumerate(self.blocks, 1):
            info = token_info and _with_later_token(token_info, context.mask, depth, model)
            # What rolls round, or comes from the next document, reaches only places without a loss.
            hidden = self.step(model, layer, hidden, tokens.roll(-depth, 1), context, info)
            predictions.append(Prediction(model.whole_rows(hidden)))
        return predictions

    def step(
        self,
        model: Decoder,
        layer: int,
        hidden: Tensor,
        later_tokens: Tensor,
        context: AttentionContext,
        token_info: TokenInfo | None = None,
    ) -> Tensor:
        """One module's hidden states, from those of the one before it."""
        block = self.blocks[layer]
        both = torch.cat([model.look_up(later_tokens).to(hidden.dtype), hidden], dim=-1)
        rotation, attend = context.for_block(block, self._last)
        hidden, _, statistics = block(
            both, rotation, attend, None, token_info and token_info.at(layer), None
        )
        if statistics is not None:
            hidden = model.observe_statistics(layer, hidden, statistics)
        return model.scaled_for_head(hidden)

    def flops_per_token(self, length: int, of_head: float) -> float:
        flops = matmul_flops(self, self.config) + len(self.layers) * of_head
        for block in self.blocks.values():
            flops += block.mixer_flops(attention_flops(self.config, self._last, length))
        return flops


def _with_later_token(info: TokenInfo, mask: MaskSpec, depth: int, model: Decoder) -> TokenInfo:
    """Only those tokens count as real that have one so many places on in their document."""
    is_real = model.context.whole(info.is_real.int()).bool()
    has_later = is_real.roll(-depth, 1) & mask.reaches(depth)
    return info._replace(is_real=model.context.own(has_later))
