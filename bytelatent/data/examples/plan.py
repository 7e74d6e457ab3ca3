"""One plan of rows for all ranks, so that a counter addresses any of them."""

import hashlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bytelatent.core.errors import UserError
from bytelatent.core.seeds import derive_seed
from bytelatent.data.config import DataConfig
from bytelatent.data.examples.example import Example
from bytelatent.data.examples.packing import Packing
from bytelatent.data.examples.store import Examples
from bytelatent.data.permutation import permute

# A source's name, and an example's number in its store.
Key = tuple[str, int]

_MOST_EXAMPLES_AN_EPOCH = 1e18


@dataclass
class _Cycles:
    """A list of keys that is never written out: each source's numbers, over and over."""

    starts: list[int] = field(default_factory=list)
    cycles: list[tuple[str, NDArray[Any]]] = field(default_factory=list)
    size: int = 0

    def add(self, source: str, numbers: NDArray[Any], count: int) -> None:
        self.starts.append(self.size)
        self.cycles.append((source, numbers))
        self.size += count

    def __getitem__(self, place: int) -> Key:
        at = bisect_right(self.starts, place) - 1
        source, numbers = self.cycles[at]
        return source, int(numbers[(place - self.starts[at]) % len(numbers)])


class Plan:
    """An epoch has each example once, or as often as its source's share of the tokens asks."""

    def __init__(
        self,
        sources: Mapping[str, Examples],
        config: DataConfig,
        seed: int,
        first_names: Mapping[str, str] | None = None,
    ) -> None:
        """A renamed source keeps the place and the shuffle of its name in `first_names`."""
        self._config, self._seed, self.first_names = config, seed, dict(first_names or {})
        self.sources = {name: sources[name] for name in sorted(sources, key=self.first_name)}
        self.shares = config.shares_after(0)
        self._counts = self._count_examples()
        offsets = np.cumsum([0, *(int(each.store.ends[-1, 0]) for each in self.sources.values())])
        self._offsets, self.cells = dict(zip(self.sources, offsets, strict=False)), int(offsets[-1])

    def with_first_names(self, first_names: Mapping[str, str]) -> "Plan":
        return Plan(self.sources, self._config, self._seed, first_names)

    def __len__(self) -> int:
        """The rows of an epoch."""
        return self._packing.rows if self._config.packing else self.examples

    @cached_property
    def examples(self) -> int:
        return sum(self._counts.values())

    @property
    def repetitions(self) -> dict[str, float]:
        """Source -> the passes over it in each epoch."""
        return {name: self._counts[name] / len(each.numbers) for name, each in self.sources.items()}

    @property
    def contents(self) -> dict[str, tuple[str, int, int]]:
        """Source -> the hash of its store, and the range of the examples that are used."""
        return {
            name: (each.store.summary["digest"], each.numbers.start, each.numbers.stop)
            for name, each in self.sources.items()
        }

    @property
    def records_digests(self) -> list[str | None]:
        """Of the fields that only a reward reads, such as a prompt's answer."""
        return [each.store.summary.get("records_digest") for each in self.sources.values()]

    @cached_property
    def fingerprint(self) -> str:
        """Of the examples' contents, wherever their files lie."""
        return fingerprint_of(self.contents.values())

    @property
    def order_settings(self) -> tuple[object, ...]:
        """All that decides the rows, other than the examples."""
        sources = [(self.first_name(name), count) for name, count in self._counts.items()]
        return sources, self._seed, self._config.shuffle, self._config.packing, self._config.seq_len

    def keys_of(self, row: int) -> list[Key]:
        """Rows count on through the epochs."""
        epoch, row = divmod(row, len(self))
        if self._config.shuffle:
            row = permute(row, len(self), derive_seed(self._seed, "epoch", epoch))
        if not self._config.packing:
            return [self._keys[row]]
        return [self._keys_by_length[length][place] for length, place in self._packing[row]]

    def examples_of(self, row: int) -> list[Example]:
        """In `extras["places"]`, each has its cells' numbers among all `cells`, counted from 1."""
        examples = []
        for name, number in self.keys_of(row):
            store = self.sources[name].store
            places = np.arange(*store.ends[number : number + 2, 0]) + self._offsets[name] + 1
            examples.append(replace(store[number], extras={"places": places}))
        return examples

    def first_name(self, source: str) -> str:
        return self.first_names.get(source, source)

    def _count_examples(self) -> dict[str, int]:
        """Source -> its examples in an epoch, with their repetitions."""
        sizes = {name: int(examples.lengths.sum()) for name, examples in self.sources.items()}
        epoch = max(sizes[name] / self.shares[name] for name in self.sources)
        counts = {
            name: len(examples.numbers) * epoch * self.shares[name] / sizes[name]
            for name, examples in self.sources.items()
        }
        if not sum(counts.values()) < _MOST_EXAMPLES_AN_EPOCH:
            raise UserError(
                f"The weights in data.sources make an epoch of {sum(counts.values()):.3g} "
                "examples. Bring them closer together, or give a source the weight 0."
            )
        return {name: round(count) for name, count in counts.items()}

    @cached_property
    def _keys(self) -> _Cycles:
        keys = _Cycles()
        for name, examples in self.sources.items():
            keys.add(name, examples.numbers.start + self._order(name), self._counts[name])
        return keys

    @cached_property
    def _keys_by_length(self) -> dict[int, _Cycles]:
        """Within each length, in the order of `_keys`."""
        by_length: dict[int, _Cycles] = defaultdict(_Cycles)
        for name, examples in self.sources.items():
            order = self._order(name)
            whole_passes, rest = divmod(self._counts[name], len(order))
            lengths = examples.lengths[order]
            places = np.argsort(lengths, kind="stable")
            for alike in np.split(places, np.flatnonzero(np.diff(lengths[places])) + 1):
                count = whole_passes * len(alike) + int(alike.searchsorted(rest))
                numbers = examples.numbers.start + order[alike]
                by_length[int(lengths[alike[0]])].add(name, numbers, count)
        return by_length

    @cached_property
    def _packing(self) -> Packing:
        counts = {length: keys.size for length, keys in self._keys_by_length.items()}
        return Packing(counts, self._config.seq_len)

    def _order(self, source: str) -> NDArray[Any]:
        """Decides who shares a row, and which examples a part of a repetition has."""
        count = len(self.sources[source].numbers)
        if not self._config.shuffle:
            return np.arange(count)
        seed = derive_seed(self._seed, "plan", self.first_name(source))
        return np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")


def fingerprint_of(contents: Iterable[Sequence[Any]]) -> str:
    """Of the values of a plan's `contents`. Saved runs rely on it."""
    facts = [(digest, range(start, stop)) for digest, start, stop in contents]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
