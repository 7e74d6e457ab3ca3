"""The key and value cache of generation."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bytelatent.core.masks import MaskSpec
from bytelatent.models.kernels import Scores, Sdpa


class KVCache:
    """Attention over everything fed so far, for rows that are padded on the left."""

    def __init__(self, padding: Tensor, capacity: int) -> None:
        """`padding` [rows] counts each row's leading filler; `capacity` includes it."""
        slots = torch.arange(capacity, device=padding.device) - padding[:, None]
        self._positions = slots.clamp(min=0)
        self._is_real = slots >= 0
        self._stored: dict[int, Tensor] = {}  # layer -> [2 or 1, rows, heads, capacity, width]
        self._kernels: dict[int | None, Sdpa] = {}
        self._places: tuple[Tensor, ...] | None = None  # rows and columns of packed tokens
        self._start = self._stop = 0
        self.has_canvas = False
        """The newest tokens see each other, and may be fed again and again."""

    def advance(self, length: int, packed: bool = False, is_canvas: bool = False) -> Tensor:
        """Makes room for `length` more tokens in each row. Returns their positions.

        With `packed`, they come as one row without the filler, which then costs no matmuls.
        """
        self._start, self._stop = self._stop, self._stop + length
        self.has_canvas = is_canvas
        self._kernels.clear()
        new = slice(self._start, self._stop)
        self._places = self._is_real[:, new].nonzero(as_tuple=True) if packed else None
        return self._positions[:, new][self._places][None] if packed else self._positions[:, new]

    def advance_some(self, is_real: Tensor, packed: bool) -> Tensor:
        """The same for rows that get different numbers of tokens. `is_real` is [rows, length]."""
        self._is_real[:, self._stop : self._stop + is_real.shape[1]] = is_real
        self._positions = (self._is_real.cumsum(1) - 1).clamp(min=0)
        return self.advance(is_real.shape[1], packed)

    def close_canvas(self) -> None:
        """What is fed next takes its place, as clean text."""
        self.has_canvas = False
        self._kernels.clear()

    def keep(self, rows: Tensor) -> None:
        """Drops all other rows, which have finished."""
        self._positions, self._is_real = self._positions[rows], self._is_real[rows]
        for layer, stored in self._stored.items():
            self._stored[layer] = stored[:, rows]

    def attend(self, layer: int, window: int | None, scores: Scores) -> "Cached":
        if window not in self._kernels:
            # Filler is a segment of its own, so that no query is left without a key.
            seen = slice(self._stop)
            spec = MaskSpec(self._positions[:, seen], self._is_real[:, seen], window=window)
            spec = replace(spec, canvas_start=self._start) if self.has_canvas else spec
            self._kernels[window] = Sdpa.lower(spec, scores, first_query=self._start)
        return Cached(self, layer, self._kernels[window])

    @property
    def is_new(self) -> bool:
        """No token comes before those that `advance` has just made room for."""
        return self._start == 0

    def store(self, layer: int, *parts: Tensor) -> Tensor:
        """Takes the new tokens' keys and values, or latents. Returns all tokens', stacked."""
        if layer not in self._stored:
            (rows, capacity), (heads, width) = self._positions.shape, parts[0].shape[2:]
            self._stored[layer] = parts[0].new_empty(len(parts), rows, heads, capacity, width)
        stored = self._stored[layer].transpose(2, 3)[:, :, : self._stop]
        for old, new in zip(stored, parts, strict=True):
            old[:, self._start :] = self.unpack(new)
        return stored

    def unpack(self, x: Tensor) -> Tensor:
        if self._places is None:
            return x
        rows = x.new_zeros(len(self._positions), self._stop - self._start, *x.shape[2:])
        return rows.index_put_(self._places, x[0])

    def pack(self, x: Tensor) -> Tensor:
        return x if self._places is None else x[self._places][None]


@dataclass(frozen=True)
class Cached:
    """One layer's `Attend`."""

    cache: KVCache
    layer: int
    kernel: Sdpa

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.to_stored(query, *self.store(key, value))

    def store(self, *parts: Tensor) -> Tensor:
        return self.cache.store(self.layer, *parts)

    def to_stored(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return self.cache.pack(self.kernel(self.cache.unpack(query), keys, values))

    def without_storing(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """While the cache is new."""
        return self.to_stored(query, self.cache.unpack(key), self.cache.unpack(value))
