"""The one decoder: an embedding, a stack of blocks, a norm and a head."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.built_ins import LAYERS, NETWORKS
from bytelatent.core.masks import MaskSpec
from bytelatent.core.shards import compute_weight
from bytelatent.models.attention_context import AttentionContext
from bytelatent.models.block import Block
from bytelatent.models.caches.cache import BatchCache, Cache
from bytelatent.models.caches.slot_cache import new_stack_cache
from bytelatent.models.config import AttentionBackend, ModelConfig
from bytelatent.models.feed_forward import TokenInfo
from bytelatent.models.flops import attention_flops, matmul_flops
from bytelatent.models.head import Prediction, ValueHead, VocabularyHead
from bytelatent.models.initial_values import Constant
from bytelatent.models.layers import Embedding, OutputLayer, Score, new_norm, optional_norm
from bytelatent.models.ops.chunked import Vocabulary
from bytelatent.models.ops.cross_entropy import LossKernel, loss_in_place
from bytelatent.models.previous_tokens import BigramEmbedding, Smear, previous_tokens
from bytelatent.models.shortcuts import ShortcutInputs
from bytelatent.models.splits import ContextSplit, TensorSplit
from bytelatent.models.stage import Stage

Result = TypeVar("Result")


class Unit(NamedTuple):
    """A module that is sharded, compiled and recomputed as a whole."""

    module: nn.Module
    layer: int | None = None
    """If `distributed.recompute_layers` can name it."""
    is_table: bool = False
    """It is only sharded."""
    is_only_trained: bool = False
    """A pass that scores leaves it out."""


@NETWORKS.register("decoder")
class Decoder(nn.Module):
    """A transformer decoder. With the config's defaults it is a Llama.

    Its parameters start empty, to be filled from a `WeightSource` or a checkpoint.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if config.vocab_size is None:
            raise ValueError("A decoder needs model.vocab_size.")
        self.config = config
        self.vocab_size = config.vocab_size

        self.embedding = Embedding(config, self.vocab_size, is_sharded=True)
        is_learned = config.positions == "learned"
        self.position_embedding = Embedding(config, config.context_length) if is_learned else None
        self.embedding_norm = optional_norm(config, config.dim, config.embedding_norm)
        self.smear = Smear(config) if config.smear else None
        self.bigrams = BigramEmbedding(config, config.bigram_rows) if config.bigram_rows else None
        # Keyed by global index, so that parameter names survive any split of the layers.
        self.layers = nn.ModuleDict({str(i): Block(config, i) for i in range(config.n_layers)})
        self.norm = new_norm(config, config.dim)

        has_logits = config.heads != "value"
        is_untied = has_logits and not config.weight_tying
        has_bias = has_logits and config.logit_bias
        self.output = OutputLayer(config, self.vocab_size) if is_untied else None
        self.logit_bias = nn.Parameter(torch.empty(self.vocab_size)) if has_bias else None
        self.score = None if config.heads == "vocabulary" else Score(config)
        mtp = config.mtp
        self.mtp: Any = LAYERS.find_built_in(f"{mtp.kind}_mtp")(config) if mtp.depth else None
        self.initial = {"logit_bias": Constant(0.0)}
        self.shard_dims = {"logit_bias": 0}

        # Whoever runs the model may replace what follows. As it is, it suits one plain process.
        self.split = TensorSplit()
        self.context = ContextSplit()
        self.loss_kernel: LossKernel = loss_in_place
        self.attn_impls: dict[int | None, AttentionBackend] = {}
        """By window, in place of the config's kernel."""
        self.in_lockstep = False
        """Other ranks wait for this one in each block, so it may leave out no pass."""
        self.observe_statistics: Callable[[int, Tensor, Any], Tensor] = lambda layer, x, _: x
        """Sees the stream after each block that has returned statistics, and returns it."""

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
        `lengths` and `row_seeds`, both [rows], tell where padding begins and seed any noise.
        """
        stage = stage or Stage(range(self.config.n_layers))
        mask = MaskSpec(positions, segment_ids, branch_ids)
        context = self.attention_context(mask, cache)
        token_info = self._token_info(tokens, lengths, row_seeds)

        if stage.is_first:
            x = self._first_stream(tokens, mask, cache)
            embeddings = x if self.config.residual_scalars else None
            lent_keys = None
        else:
            x, *others = received
            embeddings = others.pop(0) if self.config.residual_scalars else None
            lent_keys = tuple(others) or None
        shortcuts = None
        if self.config.residual_scalars or self.config.value_embedding_every:
            shortcuts = ShortcutInputs(self.context.own(tokens), embeddings)

        for layer in stage.layers:
            block = cast(Block, self.layers[str(layer)])
            rotation, attend = context.for_block(block, layer)
            info = token_info and token_info.at(layer)
            x, lent_keys, statistics = block(x, rotation, attend, lent_keys, info, shortcuts)
            if statistics is not None:
                x = self.observe_statistics(layer, x, statistics)

        if not stage.is_last:
            # torch's pipelines take each output for a tensor of the stage's own making.
            passed_on = () if embeddings is None else (embeddings.clone(),)
            return (x, *passed_on, *(lent_keys or ()))
        hidden = self.scaled_for_head(self.norm(x))
        further: Sequence[Prediction] = ()
        if self.mtp is not None and self.training:
            further = self.mtp.predict(self, hidden, tokens, context, token_info)
        return self._read(read, self.whole_rows(hidden), further)

    def _first_stream(self, tokens: Tensor, mask: MaskSpec, cache: Cache | None) -> Tensor:
        """[rows, length] -> this rank's part of [rows, length, dim]."""
        x = self._embed(tokens, mask.positions)
        if self.smear is None and self.bigrams is None:
            return x
        previous = previous_tokens(tokens, mask, cache)
        if self.smear is not None:
            # Looking them up again needs nothing from the ranks that have their places.
            earlier = self._embed(previous.ids, (mask.positions - 1).clamp(min=0))
            x = self.smear(x, earlier, self._own_places(previous.exist))
        if self.bigrams is not None:
            hashes = self.context.own(self.bigrams.hashes(tokens, previous))
            x = x + self.split.leave(self.bigrams(hashes, self.split.group))
        return x

    def _own_places(self, x: Tensor) -> Tensor:
        """[rows, length] -> the places of this rank's part of the stream."""
        return self.split.stream.own(self.context.own(x), 1)

    def look_up(self, tokens: Tensor) -> Tensor:
        """[rows, length] -> this rank's part of the table's rows, [rows, length, dim]."""
        return self.split.leave(self.embedding(self.context.own(tokens), self.split.group))

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        config = self.config
        x = self.look_up(tokens)
        if config.embedding_scale != 1:
            x = x * config.embedding_scale
        if self.position_embedding is not None:
            x = x + self.position_embedding(self._own_places(positions))
        x = self.embedding_norm(x)
        return F.dropout(x, config.embedding_dropout or 0.0, self.training)

    def _hidden(self, x: Tensor) -> Tensor:
        return self.whole_rows(self.scaled_for_head(self.norm(x)))

    def scaled_for_head(self, hidden: Tensor) -> Tensor:
        """Scaling the hidden states is cheaper than scaling the logits."""
        if self.config.logit_scale != 1 and self.config.heads != "value":
            return hidden * self.config.logit_scale
        return hidden

    def whole_rows(self, hidden: Tensor) -> Tensor:
        """On every rank, so that `read` sees no split. The head shares out its work."""
        return self.context.whole(self.split.enter(hidden))

    def _read(
        self,
        read: Callable[[VocabularyHead, Tensor], Result],
        hidden: Tensor,
        further: Sequence[Prediction] = (),
    ) -> Result:
        def with_head(hidden: Tensor) -> Result:
            return read(replace(self._head(), further=further) if further else self._head(), hidden)

        if self.separate_head is None:
            return with_head(hidden)
        return self.separate_head(hidden, read=with_head)

    def _head(self) -> VocabularyHead:
        config = self.config
        value_head = None if self.score is None else ValueHead(compute_weight(self.score.weight))
        if config.heads == "value":
            return cast(VocabularyHead, value_head)
        bias: Tensor | None = compute_weight(self.logit_bias)
        if bias is not None and config.logit_scale != 1:
            bias = bias * config.logit_scale
        weight = compute_weight((self.output or self.embedding).weight)
        vocabulary = Vocabulary(
            self.vocab_size, config.logit_softcap, self.split.group, self.loss_kernel
        )
        return VocabularyHead(weight, bias, vocabulary, self.context.group, value_head)

    def attention_context(self, mask: MaskSpec, cache: Cache | None = None) -> AttentionContext:
        return AttentionContext(
            self.config, mask, self.training, self.split.group, self.context, cache, self.attn_impls
        )

    def _token_info(
        self, tokens: Tensor, lengths: Tensor | None, row_seeds: Tensor | None
    ) -> TokenInfo | None:
        if not (self.training and self.config.is_sparse):
            return None
        places = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        is_real = places < (tokens.shape[1] if lengths is None else lengths[:, None])
        serials = places if row_seeds is None else places + row_seeds[:, None]
        return TokenInfo(self.context.own(is_real), self.context.own(serials))

    @property
    def device(self) -> torch.device:
        return next(chain(self.parameters(), self.buffers())).device

    @property
    def blocks(self) -> dict[int, Block]:
        return {int(i): block for i, block in self.layers.items() if isinstance(block, Block)}

    @property
    def later_blocks(self) -> dict[int, Block]:
        """Those that predict further tokens."""
        return {} if self.mtp is None else self.mtp.blocks

    @property
    def units(self) -> list[Unit]:
        """The last is the last to run."""
        later = [Unit(block, is_only_trained=True) for block in self.later_blocks.values()]
        return [*(Unit(block, layer) for layer, block in self.blocks.items()), *later]

    @property
    def separate_head(self) -> nn.Module | None:
        """The untied head, if only `_read` uses it, so that FSDP may gather it by itself."""
        return getattr(self, "output", None) if self.config.network.has_separate_head else None

    def new_cache(self, padding: Sequence[int], capacity: int) -> BatchCache:
        return new_stack_cache(self.config, padding, capacity, self.device)

    def keep(self, stages: Collection[Stage]) -> None:
        """Drops the parts that only other stages use. A tied embedding stays at both ends."""
        own_layers = {layer for stage in stages for layer in stage.layers}
        for layer in self.blocks.keys() - own_layers:
            del self.layers[str(layer)]
        has_head = any(stage.is_last for stage in stages)
        if not has_head:
            del self.norm, self.output, self.logit_bias, self.score
            self.mtp = None
        if not any(stage.is_first for stage in stages):
            del self.position_embedding, self.embedding_norm, self.smear, self.bigrams
            if not (has_head and self.config.embeds_at_both_ends):
                del self.embedding

    def received_shapes(self, stage: Stage, rows: int, length: int) -> list[tuple[int, ...]]:
        """Of the stream, any embeddings, and any keys and values that its first layer borrows."""
        config = self.config
        own_length = length // self.context.group.size
        stream = (rows, own_length // self.split.stream.size, config.dim)
        streams = [stream, stream] if config.residual_scalars else [stream]
        if not config.borrows_keys(stage.layers.start):
            return [*streams]
        keys = (rows, own_length, config.kv_heads // self.split.group.size, config.head_width)
        return [*streams, keys, keys]

    def flops_per_token(self, length: int) -> float:
        """Of the forward and backward matmuls, counting only the scores that causality keeps."""
        config = self.config
        head = (self.output or self.embedding).weight
        head_flops = 0
        if config.heads != "value":
            head_flops = (6 if head.requires_grad else 4) * head.numel()
        flops: float = matmul_flops(self.layers, config) + head_flops
        for layer, block in self.blocks.items():
            flops += block.mixer_flops(attention_flops(config, layer, length))
        return flops + (0 if self.mtp is None else self.mtp.flops_per_token(length, head_flops))
