"""The key and value cache of generation: what a model asks of one, and the plain form of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from bytelatent.core.masks import MaskSpec
from bytelatent.core.transfers import to_device
from bytelatent.models.ops.kernels import Attend, Scores, Sdpa

# The state before some tokens, and inputs [rows, length, ...] -> the output for those tokens, and
# the state after them. A state is None at first, and then has tensors with the rows first.
Recurrence = Callable[..., tuple[Tensor, Any]]


class Cached(ABC):
    """One layer's `Attend`, which stores what it is given, and attends to all that is stored."""

    @abstractmethod
    def __call__(self, query: Tensor, *parts: Tensor) -> Tensor:
        """`parts` are the new tokens' keys and values, or one latent that serves as both."""

    @property
    def is_new(self) -> bool:
        """No token comes before these, so they can attend among themselves in any form."""
        return False

    def store_only(self, *parts: Tensor) -> Attend:
        """While it is new: stores `parts`, and returns an `Attend` that stores nothing."""
        raise NotImplementedError


class Cache(ABC):
    """What a model's pass needs to go on from earlier tokens."""

    has_open_block = False
    """The newest tokens see each other, and may be fed again and again."""

    @abstractmethod
    def attend(self, layer: int, window: int | None, scores: Scores) -> Cached: ...

    def carry_state(self, layer: int, run: Recurrence, *inputs: Tensor) -> Tensor:
        """Runs a recurrence over the newest tokens, from the state that the earlier ones left.

        `inputs` and the output are laid out as the tokens are fed. Any filler before a row's
        first token is zeros.
        """
        raise NotImplementedError


class BatchCache(Cache):
    """For rows that all start together. Call `advance` before each pass of the model."""

    @abstractmethod
    def advance(self, length: int, packed: bool = False, is_open_block: bool = False) -> Tensor:
        """Makes room for `length` more tokens in each row. Returns their positions.

        With `packed`, prompts come as one row without the filler, which then costs no matmuls.
        """

    @abstractmethod
    def keep(self, rows: Sequence[int]) -> None:
        """Drops all other rows, which have finished. A row that is named twice gets a twin, which
        must be fed the same tokens."""


class StackCache(BatchCache):
    """The cache of one stack of blocks."""

    def __init__(self) -> None:
        self._kernels: dict[int | None, Attend] = {}  # by window, for the newest tokens
        self._places: tuple[Tensor, ...] | None = None  # rows and columns of packed tokens
        self._unpacked_shape = (0, 0)
        self.states: dict[int, Any] = {}
        """Layer -> what its mixer last returned: tensors that have the rows first."""
        self._trial_length = 0
        self._states_on_trial: dict[int, list[Any]] = {}  # layer -> the state after each token

    def carry_state(self, layer: int, run: Recurrence, *inputs: Tensor) -> Tensor:
        state, rows = self.states.get(layer), [self.unpack(each) for each in inputs]
        if not self._trial_length:
            output, self.states[layer] = run(state, *rows)
            return self.pack(output)
        # A state cannot be wound back, so each one is kept until it is known which is needed.
        outputs, self._states_on_trial[layer] = [], []
        for token in range(self._trial_length):
            output, state = run(state, *(each[:, token : token + 1] for each in rows))
            outputs.append(output)
            self._states_on_trial[layer].append(state)
        return torch.cat(outputs, dim=1)

    def advance_on_trial(self, length: int) -> Tensor:
        """As `advance`. After the pass, `accept` tells which of these tokens stay."""
        self._trial_length = length
        return self.advance(length)

    def accept(self, counts: Sequence[int]) -> None:
        """Each row keeps so many of its tokens on trial, and at least one."""

        def last_accepted(*states: Tensor | None) -> Tensor | None:
            tensors = [state for state in states if state is not None]
            rows = [tensors[count - 1][row] for row, count in enumerate(counts) if tensors]
            return torch.stack(rows) if rows else None

        for layer, states in self._states_on_trial.items():
            self.states[layer] = tree_map(last_accepted, *states)
        self._take_back([self._trial_length - count for count in counts])
        self._trial_length, self._states_on_trial = 0, {}

    @abstractmethod
    def _take_back(self, counts: Sequence[int]) -> None:
        """So many of each row's newest tokens."""

    def _keep_states(self, rows: Tensor) -> None:
        self.states = tree_map_only(Tensor, lambda state: state[rows], self.states)

    @abstractmethod
    def advance_some(self, counts: Sequence[int], length: int, may_pack: bool) -> Tensor:
        """As `advance`, but only so many of each row's `length` tokens are real: its first."""

    def close_block(self) -> None:
        """What is fed next takes its place, and attends causally."""
        self.has_open_block = False
        self._kernels.clear()

    def pack(self, x: Tensor) -> Tensor:
        """[rows, length, ...] -> the form in which the newest tokens are fed."""
        return x if self._places is None else x[self._places][None]

    def unpack(self, x: Tensor) -> Tensor:
        if self._places is None:
            return x
        return x.new_zeros(*self._unpacked_shape, *x.shape[2:]).index_put_(self._places, x[0])


class KVCache(StackCache):
    """For rows that are padded on the left, with SDPA under a mask that grows with every token."""

    def __init__(self, padding: Tensor, capacity: int) -> None:
        """`padding` [rows] counts each row's leading filler; `capacity` includes it."""
        super().__init__()
        slots = torch.arange(capacity, device=padding.device) - padding[:, None]
        self._positions = slots.clamp(min=0)
        self._is_real = slots >= 0
        self._stored: dict[int, Tensor] = {}  # layer -> [2 or 1, rows, heads, capacity, width]
        self._start = self._stop = 0

    @property
    def is_new(self) -> bool:
        return self._start == 0

    def advance(self, length: int, packed: bool = False, is_open_block: bool = False) -> Tensor:
        self._start, self._stop = self._stop, self._stop + length
        self.has_open_block = is_open_block
        self._kernels.clear()
        new = slice(self._start, self._stop)
        self._places = self._is_real[:, new].nonzero(as_tuple=True) if packed else None
        self._unpacked_shape = (len(self._positions), length)
        return self.pack(self._positions[:, new])

    def advance_some(self, counts: Sequence[int], length: int, may_pack: bool) -> Tensor:
        is_real = torch.arange(length) < torch.tensor(counts)[:, None]
        new = slice(self._stop, self._stop + length)
        self._mark_real(new, is_real)
        return self.advance(length, may_pack)

    def _take_back(self, counts: Sequence[int]) -> None:
        """What all rows give back is written over. The rest stays as filler."""
        self._stop -= min(counts)
        if length := max(counts) - min(counts):
            is_real = torch.arange(length) < max(counts) - torch.tensor(counts)[:, None]
            self._mark_real(slice(self._stop - length, self._stop), is_real)

    def _mark_real(self, slots: slice, is_real: Tensor) -> None:
        self._is_real[:, slots] = to_device(is_real, self._is_real.device)
        self._positions = (self._is_real.cumsum(1) - 1).clamp(min=0)

    def keep(self, rows: Sequence[int]) -> None:
        kept = to_device(torch.tensor(rows), self._positions.device)
        self._positions, self._is_real = self._positions[kept], self._is_real[kept]
        for layer, stored in self._stored.items():
            self._stored[layer] = stored[:, kept]
        self._keep_states(kept)

    def attend(self, layer: int, window: int | None, scores: Scores) -> Cached:
        if window not in self._kernels:
            # Filler is a segment of its own, so that no query is left without a key.
            seen = slice(self._stop)
            spec = MaskSpec(self._positions[:, seen], self._is_real[:, seen], window=window)
            spec = replace(spec, open_block_start=self._start) if self.has_open_block else spec
            kernel = Sdpa.lower(spec, scores, first_query=self._start)
            self._kernels[window] = without_plans(kernel, self._positions.device)
        return _PaddedLayer(self, layer, self._kernels[window])

    def store(self, layer: int, parts: Sequence[Tensor]) -> Tensor:
        """Returns those of all tokens so far, as [parts, rows, length, heads, width]."""
        if layer not in self._stored:
            (rows, capacity), (heads, width) = self._positions.shape, parts[0].shape[2:]
            self._stored[layer] = parts[0].new_empty(len(parts), rows, heads, capacity, width)
        stored = self._stored[layer].transpose(2, 3)[:, :, : self._stop]
        for old, new in zip(stored, parts, strict=True):
            old[:, self._start :] = self.unpack(new)
        return stored


@dataclass(frozen=True)
class _PaddedLayer(Cached):
    cache: KVCache
    layer: int
    kernel: Attend

    def __call__(self, query: Tensor, *parts: Tensor) -> Tensor:
        stored = self.cache.store(self.layer, parts)
        return self.cache.pack(self.kernel(self.cache.unpack(query), stored[0], stored[-1]))

    @property
    def is_new(self) -> bool:
        return self.cache.is_new

    def store_only(self, *parts: Tensor) -> Attend:
        self.cache.store(self.layer, parts)
        return lambda *inputs: self.cache.pack(self.kernel(*map(self.cache.unpack, inputs)))


def without_plans(kernel: Sdpa, device: torch.device) -> Sdpa:
    """On a GPU, SDPA's own choice would be cuDNN, which builds a plan for each length."""
    return replace(kernel, preferred="flash") if device.type == "cuda" else kernel
