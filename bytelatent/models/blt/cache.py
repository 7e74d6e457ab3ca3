"""What a BLT remembers while it generates."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bytelatent.core.transfers import to_device
from bytelatent.models.caches.cache import BatchCache, Cached
from bytelatent.models.caches.slot_cache import new_stack_cache
from bytelatent.models.config import ModelConfig
from bytelatent.models.ops.kernels import Scores


class PatchCache(BatchCache):
    """The caches of a BLT's four networks. It attends as that of the local decoder."""

    def __init__(
        self, config: ModelConfig, padding: Sequence[int], capacity: int, device: torch.device
    ) -> None:
        self.decoder = new_stack_cache(config, padding, capacity, device)
        self.encoder = new_stack_cache(config, padding, capacity, device)
        self.entropy = new_stack_cache(config, padding, capacity, device)
        self.latent = new_stack_cache(config, [0] * len(padding), capacity, device)
        self.patches = torch.zeros(len(padding), dtype=torch.int64, device=device)
        """[rows]: how many have been through the latent transformer."""
        self.last_patch: Tensor | None = None
        """[rows, 1, vectors, dim]: what that made of the latest."""
        is_real = torch.arange(capacity) >= torch.tensor(padding)[:, None]
        self._is_real = to_device(is_real, device)
        self._histories: dict[str, Tensor] = {}
        self._start = self._stop = 0

    def advance(self, length: int, packed: bool = False, is_open_block: bool = False) -> Tensor:
        self._start, self._stop = self._stop, self._stop + length
        self.encoder.advance(length)
        self.entropy.advance(length)
        return self.decoder.advance(length)

    def keep(self, rows: Sequence[int]) -> None:
        for cache in (self.decoder, self.encoder, self.entropy, self.latent):
            cache.keep(rows)
        kept = to_device(torch.tensor(rows), self.patches.device)
        assert self.last_patch is not None
        self.patches, self.last_patch = self.patches[kept], self.last_patch[kept]
        self._is_real = self._is_real[kept]
        self._histories = {name: history[kept] for name, history in self._histories.items()}

    def attend(self, layer: int, window: int | None, scores: Scores) -> Cached:
        return self.decoder.attend(layer, window, scores)

    @property
    def is_real(self) -> Tensor:
        """[rows, bytes so far]."""
        return self._is_real[:, : self._stop]

    def with_earlier(self, name: str, new: Tensor) -> Tensor:
        """Notes a value for each new byte, and returns those of all bytes so far."""
        if name not in self._histories:
            self._histories[name] = new.new_empty(*self._is_real.shape, *new.shape[2:])
        self._histories[name][:, self._start : self._stop] = new
        return self._histories[name][:, : self._stop]
