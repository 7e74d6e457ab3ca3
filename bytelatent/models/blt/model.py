"""Bytes are encoded, pooled into patches for a large transformer, and decoded with its help."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bytelatent.core.built_ins import NETWORKS
from bytelatent.core.masks import MaskSpec
from bytelatent.models.attention_context import AttentionContext
from bytelatent.models.block import Block
from bytelatent.models.blt.cache import PatchCache
from bytelatent.models.blt.crossing import Pooling, Reading
from bytelatent.models.blt.patcher import Patcher
from bytelatent.models.blt.patching import Sample, entropy_of, hashes, offsets_in, patch_ends
from bytelatent.models.caches.cache import BatchCache, Cache
from bytelatent.models.config import ModelConfig
from bytelatent.models.decoder import Decoder, Result, Unit
from bytelatent.models.flops import attention_flops, matmul_flops
from bytelatent.models.head import VocabularyHead
from bytelatent.models.layers import Embedding, Linear
from bytelatent.models.splits import ContextSplit, TensorSplit


class Room(NamedTuple):
    """For the patches of a row in training."""

    patches: int
    is_filled_up: bool
    """With unused slots, so that shapes stay fixed and the host never waits for a count."""


class Stack(nn.Module):
    """Blocks with a config of their own."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.split = config, TensorSplit()
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.n_layers))

    def forward(self, x: Tensor, mask: MaskSpec, cache: Cache | None = None) -> Tensor:
        context = AttentionContext(
            self.config, mask, self.training, self.split.group, ContextSplit(), cache
        )
        for layer, block in enumerate(self.layers):
            x, _, _ = block(x, *context.of(layer), None, None)
        return x


@NETWORKS.register("blt")
class ByteLatent(Decoder):
    """What it has from `Decoder` is the byte embedding, the local decoder and the head."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        assert config.blt is not None
        self.blt = blt = config.blt
        encoder, latent = config.of_stack("encoder"), config.of_stack("latent")
        rows, width = len(blt.hash_lengths) * blt.hash_rows, blt.vectors_per_patch * config.dim
        self.hash_embedding = Embedding(config, rows, is_sharded=True) if rows else None
        self.encoder, self.pooling = Stack(encoder), Pooling(encoder, blt.vectors_per_patch)
        widening = Linear(config, width, latent.dim, False, is_sharded=False)
        self.into_latent = nn.Identity() if width == latent.dim else widening
        self.latent = Stack(latent)
        self.from_latent = Linear(config, latent.dim, width, False, is_sharded=False)
        readers = config.n_layers if blt.read_in_every_layer else 1
        self.readings = nn.ModuleList(Reading(config) for _ in range(readers))
        has_entropies = blt.patcher.needs_entropies
        self.entropy = _as_constants(Decoder(config.of_stack("entropy"))) if has_entropies else None
        self.room: Room | None = None
        self.observe_patches: Callable[[Tensor], None] = lambda counts: None
        """In training, is told the bytes, their patches, and the bytes that found no room."""

    @property
    def patcher(self) -> Patcher:
        return Patcher(self.blt.patcher, self.entropy)

    @property
    def units(self) -> list[Unit]:
        before = [*self.encoder.layers, self.pooling, *self.latent.layers, *self.readings]
        tables = [] if self.hash_embedding is None else [Unit(self.hash_embedding, is_table=True)]
        constant = [Unit(each.module) for each in self.entropy.units] if self.entropy else []
        return [*constant, *tables, *map(Unit, before), *super().units]

    def new_cache(self, padding: Sequence[int], capacity: int) -> BatchCache:
        return PatchCache(self.config, padding, capacity, self.device)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        read: Callable[[VocabularyHead, Tensor], Result],
        *,
        segment_ids: Tensor | None = None,
        lengths: Tensor | None = None,
        cache: Cache | None = None,
        ends: Tensor | None = None,
        **unused: object,
    ) -> Any:
        """`ends` marks the last byte of each patch, if the rows were patched ahead of time."""
        assert unused.get("branch_ids") is None, "a patch may straddle the start of a branch"
        mask = MaskSpec(positions, segment_ids)
        if isinstance(cache, PatchCache):
            x, patches, read_ids = self._go_on(tokens, mask, cache)
        else:
            offsets = offsets_in(tokens, segment_ids)
            ends = (
                self._ends(tokens, offsets, segment_ids) if ends is None else ends | (offsets == 0)
            )
            x = self.encoder(self._embed_bytes(tokens, offsets), mask)
            patches, read_ids = self._patches(x, ends, offsets, segment_ids, lengths)
        context = self.attention_context(mask, cache)
        for layer, block in self.blocks.items():
            x = self.readings[layer](x, patches, read_ids) if layer < len(self.readings) else x
            x, _, _ = block(x, *context.of(layer), None, None)
        return self._read(read, self._hidden(x))

    @torch.no_grad()
    def _ends(self, tokens: Tensor, offsets: Tensor, segment_ids: Tensor | None) -> Tensor:
        if self.entropy is None:
            return patch_ends(self.blt.patcher, Sample(tokens, offsets))
        # In training each row goes alone, or the microbatch's shape would sway the rounding.
        step, parts = 1 if self.training else len(tokens), []
        for rows in (slice(at, at + step) for at in range(0, len(tokens), step)):
            segments = None if segment_ids is None else segment_ids[rows]
            parts.append(
                self.entropy(tokens[rows], offsets[rows], entropy_of, segment_ids=segments)
            )
        return patch_ends(self.blt.patcher, Sample(tokens, offsets, torch.cat(parts)))

    def _embed_bytes(self, tokens: Tensor, offsets: Tensor, known: int = 0) -> Tensor:
        """The first `known` are there only for the n-grams of the others."""
        x, blt = self._embed(tokens[:, known:], offsets[:, known:]), self.blt
        if self.hash_embedding is None:
            return x
        ids = hashes(tokens, offsets, blt.hash_lengths, blt.hash_rows)[:, known:]
        ids = ids + blt.hash_rows * torch.arange(ids.shape[-1], device=ids.device)
        return x + self.split.leave(
            self.hash_embedding(ids, self.split.group).sum(2, dtype=x.dtype)
        )

    def _patches(
        self,
        x: Tensor,
        ends: Tensor,
        offsets: Tensor,
        segment_ids: Tensor | None,
        lengths: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The latent transformer's outputs, and which of them each byte reads: the last patch
        that is whole, which is its own if it ends that."""
        places = torch.arange(ends.shape[1], device=ends.device)
        is_real = places < (len(places) if lengths is None else lengths[:, None])
        starts = (ends.roll(1, 1) | (offsets == 0)) & is_real
        ids = starts.cumsum(1) - 1
        room = self.room if self.training else None
        limit = room.patches if room else len(places)
        count = limit if room and room.is_filled_up else min(limit, int(ids.max()) + 1)
        count += -count % self.split.stream.size
        patch_ids = ids.masked_fill((ids >= limit) | ~is_real, count)
        read_ids = ids - (~ends).long()
        read_ids = read_ids.masked_fill((read_ids >= limit) | ~is_real, count)
        if self.training:
            counted = (is_real.expand_as(starts), starts, is_real & (read_ids == count))
            self.observe_patches(torch.stack(counted).sum((1, 2)))
        order = torch.arange(count, device=ids.device).expand(len(ids), -1)
        if segment_ids is not None:
            unused = segment_ids.new_full((len(ids), count + 1), -1)
            segment_ids = unused.scatter(1, patch_ids, segment_ids)[:, :count]
        pooled = self.pooling(x, patch_ids, count)
        return self._think(pooled, MaskSpec(order, segment_ids)), read_ids

    def _think(self, pooled: Tensor, mask: MaskSpec, cache: Cache | None = None) -> Tensor:
        x = self.latent(self.into_latent(pooled.flatten(2)), mask, cache)
        return self.from_latent(x).view(pooled.shape)

    def _go_on(self, tokens: Tensor, mask: MaskSpec, cache: PatchCache) -> tuple[Tensor, ...]:
        """Only the patches that the new bytes complete go through the latent transformer."""
        new, is_real = tokens.shape[1], cache.is_real
        sample = Sample(
            cache.with_earlier("tokens", tokens), cache.with_earlier("at", mask.positions)
        )
        if self.entropy is not None:
            entropies = self.entropy(tokens, mask.positions, entropy_of, cache=cache.entropy)
            sample = sample._replace(entropies=cache.with_earlier("entropies", entropies))
        ends = patch_ends(self.blt.patcher, sample) & is_real
        recent = [each[:, -new - max(self.blt.hash_lengths, default=0) :] for each in sample[:2]]
        x = self._embed_bytes(recent[0], recent[1], known=recent[0].shape[1] - new)
        states = cache.with_earlier("states", x := self.encoder(x, mask, cache.encoder))
        ended = ends.cumsum(1) - cache.patches[:, None]  # since the last time
        if cache.last_patch is None:
            cache.last_patch = x.new_zeros(len(x), 1, self.blt.vectors_per_patch, x.shape[-1])
        patches, counts = cache.last_patch, ended[:, -1]
        ids = ended - ends.long()
        is_due = is_real & (ids >= 0) & (ids < counts[:, None])
        # The host waits here, once: skipping the latent transformer is what makes a BLT fast.
        first, *by_row = torch.cat([is_due.any(0).int().argmax()[None], counts]).tolist()
        if count := max(*by_row, int(self.in_lockstep)):
            pooled = self.pooling(states[:, first:], ids.where(is_due, count)[:, first:], count)
            order = cache.latent.advance_some(by_row, count, may_pack=not self.in_lockstep)
            thought = self._think(cache.latent.pack(pooled), MaskSpec(order), cache.latent)
            patches = torch.cat([patches, cache.latent.unpack(thought)], 1)
            cache.last_patch = patches[torch.arange(len(x), device=x.device), counts, None]
            cache.patches = cache.patches + counts
        return x, patches, ended[:, -new:]

    def flops_per_token(self, length: int) -> float:
        """For each byte, at the mean patch size, and without the entropy model."""
        config, size = self.config, self.blt.patcher.patch_size

        def of_stack(stack: Stack, length: float) -> float:
            layers = range(stack.config.n_layers)
            return matmul_flops(stack, config) + sum(
                attention_flops(stack.config, n, length) for n in layers
            )

        def of(*parts: nn.Module) -> float:
            return sum(matmul_flops(part, config) for part in parts)

        pooling, readings = (
            self.pooling,
            [each for each in self.readings if isinstance(each, Reading)],
        )
        for_bytes = super().flops_per_token(length) + of_stack(self.encoder, length)
        for_bytes += of(
            pooling.key, pooling.value, *(m for r in readings for m in (r.query, r.out))
        )
        for_vectors = of(
            pooling.query, pooling.out, *(m for r in readings for m in (r.key, r.value))
        )
        for_patches = (
            of_stack(self.latent, length / size) + self.blt.vectors_per_patch * for_vectors
        )
        return (
            for_bytes
            + (for_patches + of(pooling.projection, self.into_latent, self.from_latent)) / size
        )


def _as_constants(model: Decoder) -> Decoder:
    """As buffers its weights are saved with the rest, but never trained, split, sharded or cast."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            module.register_buffer(name, parameter.detach())
    return model
