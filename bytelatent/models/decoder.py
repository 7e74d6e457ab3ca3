"""The one decoder."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.masks import MaskSpec
from bytelatent.core.shards import working_copy
from bytelatent.models import kernels
from bytelatent.models.attention import GroupedQueryAttention, KeysAndValues, LatentAttention
from bytelatent.models.cache import KVCache
from bytelatent.models.chunked import LossKernel, Vocabulary, loss_and_gradient
from bytelatent.models.config import ModelConfig
from bytelatent.models.feed_forward import FeedForward, MixtureOfExperts, holds_experts
from bytelatent.models.head import ValueHead, VocabularyHead
from bytelatent.models.initial_values import Constant
from bytelatent.models.layers import Embedding, Linear, Norm, Score, optional_norm
from bytelatent.models.positions import Rotation, rotation
from bytelatent.models.routing import Load, Traffic
from bytelatent.models.splits import ContextSplit, TensorSplit
from bytelatent.models.stage import Stage

Result = TypeVar("Result")
_LAYER_SERIALS = 2**40 + 1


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
        self.attention = (LatentAttention if config.mla else GroupedQueryAttention)(config, layer)
        self.attention_post_norm = optional_norm(config, config.dim, config.post_norms)
        self.feed_forward_norm = Norm(config, config.dim)
        is_routed = layer in config.expert_layers
        self.feed_forward = (
            MixtureOfExperts(config) if is_routed else FeedForward(config, config.ffn_width)
        )
        self.feed_forward_post_norm = optional_norm(config, config.dim, config.post_norms)
        self.split = TensorSplit()

    def forward(
        self,
        x: Tensor,
        rotation: Rotation | None,
        attend: kernels.Attend,
        borrowed: KeysAndValues | None,
        traffic: Traffic | None,
    ) -> tuple[Tensor, KeysAndValues | None, Load | None]:
        """Returns the stream [rows, length, dim], keys and values to lend on, and its routing."""
        enter, leave = self.split.enter, self.split.leave
        attended, keys = self.attention(enter(self.attention_norm(x)), rotation, attend, borrowed)
        x = self._add(x, self.attention_post_norm(leave(attended)))
        fed, load = self.feed_forward(enter(self.feed_forward_norm(x)), traffic)
        x = self._add(x, self.feed_forward_post_norm(leave(fed)))
        return x, keys if self.lends_keys else None, load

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
        self.config, self.vocab_size = config, vocab_size
        self.embedding = Embedding(config, vocab_size, is_cut=True)
        is_learned = config.positions == "learned"
        self.position_embedding = Embedding(config, config.context_length) if is_learned else None
        self.embedding_norm = optional_norm(config, config.dim, config.embedding_norm)
        # Keyed by global index, so that parameter names survive any split of the layers.
        self.layers = nn.ModuleDict({str(i): Block(config, i) for i in range(config.n_layers)})
        self.norm = Norm(config, config.dim)
        has_logits = config.heads != "value"
        is_untied = has_logits and not config.weight_tying
        has_bias = has_logits and config.logit_bias
        self.output = Linear(config, config.dim, vocab_size, False) if is_untied else None
        self.logit_bias = nn.Parameter(torch.empty(vocab_size)) if has_bias else None
        self.score = None if config.heads == "vocabulary" else Score(config)
        self.initial, self.cuts = {"logit_bias": Constant(0.0)}, {"logit_bias": 0}
        self.loss_kernel: LossKernel = loss_and_gradient
        self.observe_load: Callable[[int, Tensor, Load], Tensor] = lambda layer, x, load: x
        """In training, sees the stream after each layer with experts, and returns it."""
        self.split, self.context = TensorSplit(), ContextSplit()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def blocks(self) -> dict[int, Block]:
        return {int(i): block for i, block in self.layers.items() if isinstance(block, Block)}

    def keep(self, stages: Collection[Stage]) -> None:
        """Drops the parts that only other stages use. A tied embedding stays at both ends."""
        for layer in self.blocks.keys() - {layer for stage in stages for layer in stage.layers}:
            del self.layers[str(layer)]
        has_head = any(stage.is_last for stage in stages)
        if not has_head:
            del self.norm, self.output, self.logit_bias, self.score
        if not any(stage.is_first for stage in stages):
            del self.position_embedding, self.embedding_norm
            if not (has_head and self.config.ties_head):
                del self.embedding

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        read: Callable[[VocabularyHead, Tensor], Result],
        *,
        segment_ids: Tensor | None = None,
        branch_ids: Tensor | None = None,
        lengths: Tensor | None = None,
        row_seeds: Tensor | None = None,
        cache: KVCache | None = None,
        stage: Stage | None = None,
        received: Sequence[Tensor] = (),
    ) -> Any:
        """Runs [rows, length] tokens and returns `read(head, hidden states [rows, length, dim])`.

        `read` is called in here because a sharded head's weight is whole only during this call.
        A `stage` that is not the last returns instead what the next is to be handed as `received`.
        `lengths` and `row_seeds`, both [rows], are for routers: where padding begins, and noise.
        """
        config, stage = self.config, stage or Stage(range(self.config.n_layers))
        scores = kernels.Scores.of(config, tokens.device, self.training)
        scores = scores.of_own_heads(self.split.group)
        attends: dict[int | None, kernels.Attend] = {}

        def attend_for(layer: int, window: int | None) -> kernels.Attend:
            if cache is not None:  # a layer that borrows keys shares their place in the cache
                return cache.attend(layer - config.borrows_keys(layer), window, scores)
            if window not in attends:
                mask = MaskSpec(positions, segment_ids, branch_ids, window)
                attends[window] = self.context.lower(mask, scores, config)
            return attends[window]

        angles = rotation(config, positions)
        angles = angles and Rotation(*map(self.context.own, angles))
        x, *keys = [self._embed(tokens, positions)] if stage.is_first else received
        lent, blocks = tuple(keys) or None, self.blocks
        traffic = self._traffic(tokens, lengths, row_seeds)
        for layer in stage.layers:
            attend = attend_for(layer, blocks[layer].window)
            own = traffic and traffic._replace(serials=traffic.serials + layer * _LAYER_SERIALS)
            x, lent, load = blocks[layer](x, angles, attend, lent, own)
            x = x if load is None else self.observe_load(layer, x, load)
        return self._read_out(x, read) if stage.is_last else (x, *(lent or ()))

    def received_shapes(self, stage: Stage, rows: int, length: int) -> list[tuple[int, ...]]:
        """Of the stream, and of any keys and values that the stage's first layer borrows."""
        config, length = self.config, length // self.context.group.size
        keys = (rows, length, config.kv_heads // self.split.group.size, config.head_width)
        borrowed = [keys, keys] if config.borrows_keys(stage.layers.start) else []
        return [(rows, length // self.split.stream.size, config.dim), *borrowed]

    def _traffic(
        self, tokens: Tensor, lengths: Tensor | None, row_seeds: Tensor | None
    ) -> Traffic | None:
        if not (self.training and self.config.moe):
            return None
        places = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        is_real = places < (tokens.shape[1] if lengths is None else lengths[:, None])
        serials = places if row_seeds is None else places + row_seeds[:, None]
        return Traffic(self.context.own(is_real), self.context.own(serials))

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.split.leave(self.embedding(self.context.own(tokens), self.split.group))
        if self.config.embedding_scale != 1:
            x = x * self.config.embedding_scale
        if self.position_embedding is not None:
            x = x + self.position_embedding(self.split.stream.own(self.context.own(positions), 1))
        return F.dropout(
            self.embedding_norm(x), self.config.embedding_dropout or 0.0, self.training
        )

    def _read_out(self, x: Tensor, read: Callable[[VocabularyHead, Tensor], Result]) -> Result:
        """Every rank reads whole rows, so `read` sees no split. The head shares out its work."""
        config, hidden = self.config, self.norm(x)
        values = None if self.score is None else ValueHead(working_copy(self.score.weight))
        if config.heads == "value":
            return read(cast(VocabularyHead, values), self.context.whole(self.split.enter(hidden)))
        bias: Tensor | None = working_copy(self.logit_bias)
        if config.logit_multiplier != 1:  # cheaper here than on the logits
            hidden = hidden * config.logit_multiplier
            bias = None if bias is None else bias * config.logit_multiplier
        weight = working_copy((self.output or self.embedding).weight)
        words = Vocabulary(
            self.vocab_size, config.logit_softcap, self.split.group, self.loss_kernel
        )
        head = VocabularyHead(weight, bias, words, self.context.group, values)
        return read(head, self.context.whole(self.split.enter(hidden)))

    def flops_per_token(self, length: int) -> float:
        """Of the forward and backward matmuls, counting only the scores that causality keeps."""
        config = self.config
        learning = [p.shape for p in self.layers.parameters() if p.ndim > 1 and p.requires_grad]
        linears = [each for each in self.layers.modules() if isinstance(each, Linear)]
        frozen = [each.shape for each in linears if each.quantized or not each.weight.requires_grad]
        head = (self.output or self.embedding).weight
        head_flops = (6 if head.requires_grad else 4) * head.numel() * (config.heads != "value")
        windows = [min(block.window or length, length) for block in self.blocks.values()]
        keys_seen = sum(window - window**2 / (2 * length) for window in windows)
        attention = 6 * config.n_heads * (config.head_width + config.value_width) * keys_seen
        matmuls = 6 * count_active(learning, config) + 4 * count_active(frozen, config)
        return matmuls + head_flops + attention


def count_active(shapes: Iterable[torch.Size], config: ModelConfig) -> int:
    """The weights that one token meets."""
    moe = config.moe
    return sum(
        each.numel() // moe.n_experts * moe.top_k if moe and holds_experts(each) else each.numel()
        for each in shapes
    )


def parameter_shapes(config: ModelConfig) -> dict[str, torch.Size]:
    """The routers' selection biases are among them."""
    with torch.device("meta"):
        return {name: tensor.shape for name, tensor in Decoder(config).state_dict().items()}
