"""The one decoder."""

from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.built_ins import PARTS
from bytelatent.core.masks import MaskSpec
from bytelatent.core.shards import working_copy
from bytelatent.models.attention import Attention, KeysAndValues, LatentAttention
from bytelatent.models.cache import Cache
from bytelatent.models.chunked import Vocabulary
from bytelatent.models.config import AttentionBackend, ModelConfig
from bytelatent.models.cross_entropy import LossKernel, loss_in_place
from bytelatent.models.feed_forward import (
    BranchNorms,
    FeedForward,
    MixtureOfExperts,
    SideBySide,
)
from bytelatent.models.flops import attention_flops, matmul_flops
from bytelatent.models.fused.fusion import Fusion
from bytelatent.models.fused.projections import is_unobserved
from bytelatent.models.head import ValueHead, VocabularyHead
from bytelatent.models.initial_values import Constant
from bytelatent.models.layers import (
    BareNorm,
    Embedding,
    Norm,
    OutputLayer,
    Score,
    optional_norm,
)
from bytelatent.models.mixer import Mixer
from bytelatent.models.own_parts import build_part
from bytelatent.models.positions import Rotation
from bytelatent.models.routing import Load, Traffic
from bytelatent.models.sight import Sight
from bytelatent.models.slot_cache import new_stack_cache
from bytelatent.models.splits import ContextSplit, TensorSplit
from bytelatent.models.stage import Stage

Result = TypeVar("Result")


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.lends_keys = config.borrows_keys(layer + 1) or config.diffusion is not None
        self.dropout = config.residual_dropout or 0.0
        self.branch_scale = (
            config.depth_multiplier and config.depth_multiplier / config.n_layers**0.5
        )
        self.attention_norm = Norm(config, config.dim)
        token_mixer = _token_mixer(config.of_layer(layer), layer)
        self.is_recurrent = isinstance(token_mixer, Mixer)
        if self.is_recurrent:
            self.mixer = token_mixer
        else:
            self.attention = token_mixer
        self.attention_post_norm = optional_norm(config, config.dim, config.post_norms)
        self.feed_forward_norm, self.feed_forward, self.feed_forward_post_norm = _feed_forward(
            config, layer
        )
        self.initial: dict[str, Constant] = {}
        self.split = TensorSplit()
        self.fusion = Fusion()

    def forward(
        self,
        x: Tensor,
        rotation: Rotation | None,
        attend: Any,
        borrowed: KeysAndValues | None,
        traffic: Traffic | None,
    ) -> tuple[Tensor, KeysAndValues | None, Load | None]:
        """Returns the stream [rows, length, dim], keys and values to lend on, and its routing.

        `attend` brings the mask, the kernel and any cache. In a recurrent block, it runs the mixer.
        """
        enter, leave = self.split.enter, self.split.leave
        x, normed = self._add_and_norm(x, None, self.attention_norm)
        if self.is_recurrent:
            attended, keys = attend(self.mixer, enter(normed)), None
        else:
            attended, keys = self.attention(enter(normed), rotation, attend, borrowed)
        attended = self._as_branch(self.attention_post_norm(leave(attended)))

        x, normed = self._add_and_norm(x, attended, self.feed_forward_norm)
        fed, load = self.feed_forward(enter(normed), traffic)
        x = x + self._as_branch(self.feed_forward_post_norm(leave(fed)))
        return x, keys if self.lends_keys else None, load

    def _as_branch(self, output: Tensor) -> Tensor:
        if self.training and self.dropout:
            output = F.dropout(output, self.dropout)
        return output * self.branch_scale if self.branch_scale else output

    def _add_and_norm(
        self, x: Tensor, branch: Tensor | None, norm: nn.Module
    ) -> tuple[Tensor, Tensor]:
        """The stream with any branch added, and its norm."""
        kernel = self.fusion.add_and_norm
        if kernel is not None and type(norm) is Norm and is_unobserved(norm):
            return kernel(x, branch, norm.gain(x.dtype), norm.eps)
        x = x if branch is None else x + branch
        return x, norm(x)


def _token_mixer(config: ModelConfig, layer: int) -> nn.Module:
    if (name := config.mixer_of(layer)) != "attention":
        return build_part(name, "model.mixers", (Mixer, Attention), config, layer)
    if config.attention_part:
        return build_part(
            config.attention_part, "model.attention_part", (Attention,), config, layer
        )
    return (LatentAttention if config.mla else PARTS.find_built_in("attention"))(config, layer)


def _feed_forward(config: ModelConfig, layer: int) -> tuple[nn.Module, nn.Module, nn.Module]:
    """With the norms before and after it."""
    moe = config.moe if layer in config.expert_layers else None
    if moe and moe.branch_norms:
        return BareNorm(config), SideBySide(config), BranchNorms(config)
    inner: nn.Module
    if moe:
        inner = MixtureOfExperts(config)
    elif name := config.feed_forward_part:
        key = "model.feed_forward_part"
        inner = build_part(name, key, (FeedForward,), config, config.ffn_width)
    else:
        inner = FeedForward(config, config.ffn_width)
    return Norm(config, config.dim), inner, optional_norm(config, config.dim, config.post_norms)


class Unit(NamedTuple):
    """A module that is sharded, compiled and recomputed as a whole."""

    module: nn.Module
    layer: int | None = None
    """If `distributed.recompute_layers` can name it."""
    is_table: bool = False
    """It is only sharded."""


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
        self.output = OutputLayer(config, vocab_size) if is_untied else None
        self.logit_bias = nn.Parameter(torch.empty(vocab_size)) if has_bias else None
        self.score = None if config.heads == "vocabulary" else Score(config)
        self.initial, self.cuts = {"logit_bias": Constant(0.0)}, {"logit_bias": 0}
        self.loss_kernel: LossKernel = loss_in_place
        self.observe_load: Callable[[int, Tensor, Load], Tensor] = lambda layer, x, load: x
        """In training, sees the stream after each layer with experts, and returns it."""
        self.split, self.context = TensorSplit(), ContextSplit()
        self.attn_impls: dict[int | None, AttentionBackend] = {}
        self.in_lockstep = False
        """Other ranks wait for this one in each block, so it may leave out no pass."""

    @property
    def device(self) -> torch.device:
        return next(chain(self.parameters(), self.buffers())).device

    @property
    def blocks(self) -> dict[int, Block]:
        return {int(i): block for i, block in self.layers.items() if isinstance(block, Block)}

    @property
    def units(self) -> list[Unit]:
        """The last is the last to run."""
        return [Unit(block, layer) for layer, block in self.blocks.items()]

    def new_cache(self, padding: Sequence[int], capacity: int) -> Cache:
        return new_stack_cache(self.config, padding, capacity, self.device)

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
        cache: Cache | None = None,
        stage: Stage | None = None,
        received: Sequence[Tensor] = (),
    ) -> Any:
        """Runs [rows, length] tokens and returns `read(head, hidden states [rows, length, dim])`.

        `read` is called in here because a sharded head's weight is whole only during this call.
        A `stage` that is not the last returns instead what the next is to be handed as `received`.
        `lengths` and `row_seeds`, both [rows], are for routers: where padding begins, and noise.
        """
        stage = stage or Stage(range(self.config.n_layers))
        sight = self._sight(MaskSpec(positions, segment_ids, branch_ids), cache)
        x, *keys = [self._embed(tokens, positions)] if stage.is_first else received
        lent, blocks = tuple(keys) or None, self.blocks
        traffic = self._traffic(tokens, lengths, row_seeds)
        for layer in stage.layers:
            block = blocks[layer]
            inputs = (None, sight.for_mixer(layer)) if block.is_recurrent else sight.of(layer)
            x, lent, load = block(x, *inputs, lent, traffic and traffic.at(layer))
            x = x if load is None else self.observe_load(layer, x, load)
        return self._read(read, self._hidden(x)) if stage.is_last else (x, *(lent or ()))

    def received_shapes(self, stage: Stage, rows: int, length: int) -> list[tuple[int, ...]]:
        """Of the stream, and of any keys and values that the stage's first layer borrows."""
        config, length = self.config, length // self.context.group.size
        keys = (rows, length, config.kv_heads // self.split.group.size, config.head_width)
        borrowed = [keys, keys] if config.borrows_keys(stage.layers.start) else []
        return [(rows, length // self.split.stream.size, config.dim), *borrowed]

    def _sight(self, mask: MaskSpec, cache: Cache | None = None) -> Sight:
        return Sight(
            self.config, mask, self.training, self.split.group, self.context, cache, self.attn_impls
        )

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

    def _hidden(self, x: Tensor) -> Tensor:
        """Whole rows on every rank, so that `read` sees no split. The head shares out its work."""
        config, hidden = self.config, self.norm(x)
        if config.logit_scale != 1 and config.heads != "value":  # cheaper than on the logits
            hidden = hidden * config.logit_scale
        return self.context.whole(self.split.enter(hidden))

    @property
    def separate_head(self) -> nn.Module | None:
        """The untied head, if only `_read` uses it, so that FSDP may gather it by itself."""
        return getattr(self, "output", None)

    def _read(self, read: Callable[[VocabularyHead, Tensor], Result], hidden: Tensor) -> Result:
        if self.separate_head is None:
            return read(self._head(), hidden)
        return self.separate_head(hidden, read=lambda hidden: read(self._head(), hidden))

    def _head(self) -> VocabularyHead:
        config = self.config
        values = None if self.score is None else ValueHead(working_copy(self.score.weight))
        if config.heads == "value":
            return cast(VocabularyHead, values)
        bias: Tensor | None = working_copy(self.logit_bias)
        if bias is not None and config.logit_scale != 1:
            bias = bias * config.logit_scale
        weight = working_copy((self.output or self.embedding).weight)
        table = working_copy(self.embedding.weight) if config.diffusion else None
        words = Vocabulary(
            self.vocab_size, config.logit_softcap, self.split.group, self.loss_kernel
        )
        return VocabularyHead(weight, bias, words, self.context.group, values, table)

    def flops_per_token(self, length: int) -> float:
        """Of the forward and backward matmuls, counting only the scores that causality keeps."""
        config = self.config
        head = (self.output or self.embedding).weight
        head_flops = (6 if head.requires_grad else 4) * head.numel() * (config.heads != "value")
        attending = [layer for layer, block in self.blocks.items() if not block.is_recurrent]
        attention = sum(attention_flops(config, layer, length) for layer in attending)
        return matmul_flops(self.layers, config) + head_flops + attention
