"""What a BLT remembers while it generates."""

import torch
from torch import Tensor

from bytelatent.models.cache import KVCache


class PatchCache(KVCache):
    """Itself the local decoder's cache, with those of the other three networks."""

    def __init__(self, padding: Tensor, capacity: int) -> None:
        super().__init__(padding, capacity)
        self.encoder, self.entropy = KVCache(padding, capacity), KVCache(padding, capacity)
        self.latent = KVCache(torch.zeros_like(padding), capacity)
        self.patches = torch.zeros_like(padding)
        """[rows]: how many have been through the latent transformer."""
        self.last_patch: Tensor | None = None
        """[rows, 1, vectors, dim]: what that made of the latest."""
        self._histories: dict[str, Tensor] = {}

    def advance(self, length: int, packed: bool = False, is_canvas: bool = False) -> Tensor:
        self.encoder.advance(length)
        self.entropy.advance(length)
        return super().advance(length)

    def keep(self, rows: Tensor) -> None:
        super().keep(rows)
        for cache in (self.encoder, self.entropy, self.latent):
            cache.keep(rows)
        assert self.last_patch is not None
        self.patches, self.last_patch = self.patches[rows], self.last_patch[rows]
        self._histories = {name: history[rows] for name, history in self._histories.items()}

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
