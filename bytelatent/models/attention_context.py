"""What each layer's attention is handed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from bytelatent.core.groups import Group
from bytelatent.core.masks import MaskSpec
from bytelatent.models import positions
from bytelatent.models.block import Block
from bytelatent.models.caches.cache import Cache
from bytelatent.models.config import AttentionBackend, ModelConfig
from bytelatent.models.mixers.mixer import MixFromCache, MixWholeRows, starts_in
from bytelatent.models.ops import kernels
from bytelatent.models.positions import Rotation
from bytelatent.models.splits import ContextSplit


@dataclass(frozen=True)
class AttentionContext:
    """For one pass through some blocks. Layers of one kind share their rotation and their mask."""

    config: ModelConfig
    mask: MaskSpec
    """Without a window. With a cache, only its positions count."""
    is_training: bool
    tensor_group: Group
    context: ContextSplit
    cache: Cache | None = None
    attn_impls: Mapping[int | None, AttentionBackend] = field(default_factory=dict)
    """By window, in place of the config's."""
    _rotations: dict[int | None, Rotation | None] = field(default_factory=dict)
    _scores: dict[int | None, kernels.Scores] = field(default_factory=dict)
    _attends: dict[int | None, kernels.Attend] = field(default_factory=dict)

    def for_block(self, block: Block, layer: int) -> tuple[Rotation | None, Any]:
        """Its arguments `rotation` and `attend`."""
        if block.attends:
            return self.of(layer)
        return None, (self._for_mixer(layer) if block.is_recurrent else None)

    def of(self, layer: int) -> tuple[Rotation | None, kernels.Attend]:
        """RoPE's angles for this rank's tokens, and the function that attends."""
        config = self.config.of_layer(layer)
        window = self.config.window_of(layer)
        if window not in self._rotations:
            self._rotations[window] = self._own_rotation(config)
            scores = kernels.Scores.of(config, self.mask.positions.device, self.is_training)
            self._scores[window] = scores.of_own_heads(self.tensor_group)
        rotation = self._rotations[window] if config.rotates(layer) else None
        scores = self._scores[window]

        if self.cache is not None:
            # A layer that borrows keys shares their place in the cache.
            place = layer - 1 if config.borrows_keys(layer) else layer
            return rotation, self.cache.attend(place, window, scores)
        if window not in self._attends:
            if window in self.attn_impls:
                config = config.model_copy(update={"attn_impl": self.attn_impls[window]})
            mask = replace(self.mask, window=window)
            self._attends[window] = self.context.lower(mask, scores, config)
        return rotation, self._attends[window]

    def _own_rotation(self, config: ModelConfig) -> Rotation | None:
        angles = positions.rotation(config, self.mask.query_positions)
        if angles is None:
            return None
        return Rotation(cos=self.context.own(angles.cos), sin=self.context.own(angles.sin))

    def _for_mixer(self, layer: int) -> MixWholeRows | MixFromCache:
        if self.cache is None:
            starts = starts_in(self.mask)
            return MixWholeRows(starts, self.mask.branch_ids, self.tensor_group, self.context)
        return MixFromCache(self.cache, layer, self.mask.positions, self.tensor_group)
