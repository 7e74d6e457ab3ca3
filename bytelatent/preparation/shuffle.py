"""A shuffle in bounded memory. Each document draws a random key, and they are sorted by it.

Documents are first written in *piles*, each sorted in memory. Any range of keys is then one
stretch of each pile.
"""

import os
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import orjson
from numpy.typing import NDArray

KEYS = 2**63
_OVERHEAD_BYTES = 160  # of Python's objects, for each document


def keyed(texts: Iterable[str], seed: int) -> Iterator[tuple[int, bytes]]:
    """As lines of JSON."""
    draw = random.Random(seed).getrandbits
    for text in texts:
        # Copied, since orjson's result keeps the far larger buffer that it was written into.
        yield draw(63), orjson.dumps({"text": text}) + b"\n"


def write_piles(
    documents: Iterable[tuple[int, bytes]], folder: Path, buffer_bytes: float
) -> Iterator[Path]:
    pile: list[tuple[int, bytes]] = []
    size = number = 0
    for document in documents:
        pile.append(document)
        if (size := size + len(document[1]) + _OVERHEAD_BYTES) >= buffer_bytes:
            yield _write_pile(pile, folder / f"{number}.jsonl")
            size, number = 0, number + 1
    if pile:
        yield _write_pile(pile, folder / f"{number}.jsonl")


def _write_pile(pile: list[tuple[int, bytes]], path: Path) -> Path:
    pile.sort()
    starts = np.cumsum([0, *(len(line) for _, line in pile)])
    with path.open("wb", 2**20) as lines, path.with_suffix(".keys").open("wb") as keys:
        lines.writelines(line for _, line in pile)
        keys.write(np.array([[*(key for key, _ in pile), KEYS], starts], np.uint64).tobytes())
        for file in (lines, keys):
            file.flush()
            os.fsync(file.fileno())
    pile.clear()
    return path


@dataclass(frozen=True)
class Piles:
    paths: Sequence[Path]
    buffer_bytes: float

    def key_after(self, documents: int) -> int:
        """The lowest key that has this many documents below it."""
        lowest = np.array([KEYS], np.uint64)
        for path in self.paths:
            lowest = np.sort(np.concatenate([lowest, _table(path)[0, : documents + 1]]))[
                : documents + 1
            ]
        return int(lowest[-1])

    def lines(self, start: int, stop: int) -> Iterator[bytes]:
        """Those with keys in the range, in order."""
        documents = sum(path.with_suffix(".keys").stat().st_size // 16 for path in self.paths)
        size = sum(path.stat().st_size for path in self.paths) + documents * _OVERHEAD_BYTES
        count = int(size * (stop - start) / KEYS / self.buffer_bytes) + 1
        for bounds in pairwise(even_cuts(start, stop, count)):
            pile = [document for path in self.paths for document in _stretch(path, bounds)]
            pile.sort(reverse=True)
            while pile:
                yield pile.pop()[1]


def even_cuts(start: int, stop: int, count: int) -> list[int]:
    return [start + (stop - start) * n // count for n in range(count + 1)]


def _table(path: Path) -> NDArray[np.uint64]:
    """[2, documents + 1]: keys, and where their lines start."""
    return np.memmap(path.with_suffix(".keys"), np.uint64, mode="r").reshape(2, -1)


def _stretch(path: Path, bounds: tuple[int, int]) -> Iterator[tuple[int, bytes]]:
    keys, starts = _table(path)
    first, last = keys.searchsorted(np.array(bounds, np.uint64))
    with path.open("rb", 2**16) as file:
        file.seek(starts[first])
        yield from zip(keys[first:last].tolist(), file, strict=False)
