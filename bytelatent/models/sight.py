"""What each layer's attention is handed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from bytelatent.core.groups import Group
from bytelatent.core.masks import MaskSpec
from bytelatent.models import kernels
from bytelatent.models.cache import Cache, StackCache
from bytelatent.models.config import AttentionBackend, ModelConfig
from bytelatent.models.mixer import MixFromCache, MixWholeRows, starts_in
from bytelatent.models.positions import Rotation, rotation
from bytelatent.models.splits import ContextSplit


@dataclass(frozen=True)
class Sight:
    """For one pass through some blocks. Layers of one kind share their rotation and their mask."""

    config: ModelConfig
    mask: MaskSpec
    """Without a window. With a cache, only its positions count."""
    is_training: bool
    head_holders: Group
    context: ContextSplit
    cache: Cache | None = None
    attn_impls: Mapping[int | None, AttentionBackend] = field(default_factory=dict)
    """By window, in place of the config's."""
    _rotations: dict[int | None, Rotation | None] = field(default_factory=dict)
    _scores: dict[int | None, kernels.Scores] = field(default_factory=dict)
    _attends: dict[int | None, kernels.Attend] = field(default_factory=dict)

    def of(self, layer: int) -> tuple[Rotation | None, kernels.Attend]:
        config, window = self.config.of_layer(layer), self.config.window_of(layer)
        if window not in self._rotations:
            angles = rotation(config, self.mask.query_positions)
            self._rotations[window] = angles and Rotation(*map(self.context.own, angles))
            scores = kernels.Scores.of(config, self.mask.positions.device, self.is_training)
            self._scores[window] = scores.of_own_heads(self.head_holders)
        if self.cache is not None:  # a layer that borrows keys shares their place in the cache
            place = layer - config.borrows_keys(layer)
            return self._rotations[window], self.cache.attend(place, window, self._scores[window])
        if window not in self._attends:
            mask = replace(self.mask, window=window)
            if window in self.attn_impls:
                config = config.model_copy(update={"attn_impl": self.attn_impls[window]})
            self._attends[window] = self.context.lower(mask, self._scores[window], config)
        return self._rotations[window], self._attends[window]

    def for_mixer(self, layer: int) -> MixWholeRows | MixFromCache:
        if self.cache is None:
            starts = starts_in(self.mask)
            return MixWholeRows(starts, self.mask.branch_ids, self.head_holders, self.context)
        assert isinstance(self.cache, StackCache)
        return MixFromCache(self.cache, layer, self.mask.positions, self.head_holders)
