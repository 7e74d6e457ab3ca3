"""One plan of rows for all ranks, so that a counter addresses any of them."""

import hashlib
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bytelatent.core.seeds import derive_seed
from bytelatent.data.config import DataConfig
from bytelatent.data.examples.example import Example
from bytelatent.data.examples.store import Examples
from bytelatent.data.permutation import permute

# A source's name, and an example's number in its store.
Key = tuple[str, int]


class Plan:
    """An epoch has each example once, or as often as its source's share of the tokens asks."""

    def __init__(self, sources: Mapping[str, Examples], config: DataConfig, seed: int) -> None:
        self.sources, self._seed, self._shuffles = sources, seed, config.shuffle
        shares = config.shares_after(0)
        sizes = {name: int(examples.lengths.sum()) for name, examples in sources.items()}
        epoch = max(sizes[name] / shares[name] for name in sources)
        self._keys: list[Key] = []
        lengths: list[int] = []
        for name, examples in sources.items():
            count = round(len(examples.numbers) * epoch * shares[name] / sizes[name])
            picks = self._order(len(examples.numbers), name)[
                np.arange(count) % len(examples.numbers)
            ]
            self._keys += [(name, examples.numbers[pick]) for pick in picks.tolist()]
            lengths += examples.lengths[picks].tolist()
        self._rows = _pack(lengths, config.seq_len) if config.packing else None
        offsets = np.cumsum([0, *(int(each.store.ends[-1, 0]) for each in sources.values())])
        self._offsets, self.cells = dict(zip(sources, offsets, strict=False)), int(offsets[-1])

    def __len__(self) -> int:
        """The rows of an epoch."""
        return len(self._rows or self._keys)

    @property
    def examples(self) -> int:
        return len(self._keys)

    @property
    def fingerprint(self) -> str:
        """Of the examples' contents, wherever their files lie."""
        facts = [(each.store.summary["digest"], each.numbers) for each in self.sources.values()]
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    def keys_of(self, row: int) -> list[Key]:
        """Rows count on through the epochs."""
        epoch, row = divmod(row, len(self))
        if self._shuffles:
            row = permute(row, len(self), derive_seed(self._seed, "epoch", epoch))
        return [self._keys[number] for number in (self._rows[row] if self._rows else [row])]

    def examples_of(self, row: int) -> list[Example]:
        """In `extras["places"]`, each has its cells' numbers among all `cells`, counted from 1."""
        examples = []
        for name, number in self.keys_of(row):
            store = self.sources[name].store
            places = np.arange(*store.ends[number : number + 2, 0]) + self._offsets[name] + 1
            examples.append(replace(store[number], extras={"places": places}))
        return examples

    def _order(self, count: int, source: str) -> NDArray[Any]:
        """Decides who shares a row, and which examples a part of a repetition has."""
        if not self._shuffles:
            return np.arange(count)
        seed = derive_seed(self._seed, "plan", source)
        return np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")


def _pack(lengths: Sequence[int], room: int) -> list[list[int]]:
    """Best fit, longest first. No example is cut."""
    rows: list[list[int]] = []
    by_gap: dict[int, list[list[int]]] = defaultdict(list)
    gaps: list[int] = []  # those that some row has, in order
    for number in sorted(range(len(lengths)), key=lambda n: -lengths[n]):
        if (at := bisect_left(gaps, lengths[number])) == len(gaps):
            gap, row = room, list[int]()
            rows.append(row)
        else:
            row = by_gap[gap := gaps[at]].pop()
            if not by_gap[gap]:
                del gaps[at]
        row.append(number)
        if not by_gap[gap := gap - lengths[number]]:
            insort(gaps, gap)
        by_gap[gap].append(row)
    return rows
