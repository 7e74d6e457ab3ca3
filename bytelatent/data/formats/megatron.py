"""Megatron's pairs: token ids in a .bin, and where each document lies in an .idx."""

import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bytelatent.core.errors import UserError
from bytelatent.system.files import replacing

# Magic, version, code of the ids' type, sequences, and documents plus one.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
# 6 and 7 are floats, which are not tokens.
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CHECKED_AT_ONCE = 2**20


def data_file(index: Path) -> Path:
    return index.with_suffix(".BIN" if index.suffix.isupper() else ".bin")


def _mapped(path: Path) -> NDArray[np.uint8]:
    try:
        if not path.stat().st_size:  # which cannot be mapped
            return np.empty(0, np.uint8)
        return np.asarray(np.memmap(path, np.uint8, mode="r"))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Megatron data is a pair.") from None


@dataclass(frozen=True)
class Pair:
    """Opening one takes the same time for any size. `check` reads the whole index."""

    index: Path
    tokens: NDArray[Any]
    lengths: NDArray[Any]
    offsets: NDArray[Any]
    boundaries: NDArray[Any]
    """Document i is the sequences from entry i up to entry i + 1."""

    @classmethod
    def open(cls, index: Path) -> "Pair":
        content = _mapped(index)
        if len(content) < _HEADER.size or content[: len(_MAGIC)].tobytes() != _MAGIC:
            raise _damaged(index, "it lacks the header of Megatron's mmap format")
        _, version, code, sequences, boundaries = _HEADER.unpack(content[: _HEADER.size].tobytes())
        if version != 1 or code not in _TYPES:
            raise _damaged(index, f"version {version} with type code {code} does not hold tokens")
        cuts = [_HEADER.size, _HEADER.size + 4 * sequences, _HEADER.size + 12 * sequences]
        end = cuts[-1] + 8 * boundaries
        if len(content) not in (end, end + sequences):  # multimodal ones add a byte for each
            raise _damaged(index, f"its header calls for {end} bytes, and it has {len(content)}")
        parts = zip(np.split(content[:end], cuts)[1:], ("<i4", "<i8", "<i8"), strict=True)
        lengths, offsets, starts = (np.frombuffer(part, kind) for part, kind in parts)
        data, kind = _mapped(data_file(index)), np.dtype(_TYPES[code])
        size = int(offsets[-1]) + int(lengths[-1]) * kind.itemsize if sequences else 0
        if len(data) != size or size % kind.itemsize:
            cause = f"it describes {size} bytes, and {data_file(index).name} has {len(data)}"
            raise _damaged(index, cause)
        return cls(index, data.view(kind), lengths, offsets, starts)

    def check(self) -> None:
        at = 0
        for start in range(0, len(self.lengths), _CHECKED_AT_ONCE):
            part = slice(start, start + _CHECKED_AT_ONCE)
            sizes = self.lengths[part].astype(np.int64) * self.tokens.itemsize
            ends = at + sizes.cumsum()
            if (sizes < 0).any() or (ends - sizes != self.offsets[part]).any():
                raise _damaged(self.index, "its offsets do not follow from its lengths")
            at = int(ends[-1])
        cuts = self.boundaries
        if (
            not len(cuts)
            or (cuts[0], cuts[-1]) != (0, len(self.lengths))
            or (cuts[1:] < cuts[:-1]).any()
        ):
            raise _damaged(self.index, "its documents do not cover its sequences in order")

    def __len__(self) -> int:
        return len(self.boundaries) - 1

    def __getitem__(self, number: int) -> NDArray[Any]:
        return self.tokens[self._start_of(number) : self._start_of(number + 1)]

    def _start_of(self, document: int) -> int:
        sequence = self.boundaries.item(document)
        if sequence == len(self.offsets):
            return len(self.tokens)
        return self.offsets.item(sequence) // self.tokens.itemsize


def find_document(
    read: Callable[[int, int], bytes], number: int, data_bytes: int
) -> tuple[int, int, str]:
    """Its start and end in the .bin, and the ids' type. `read` gives bytes of a checked .idx."""
    _, _, code, sequences, _ = _HEADER.unpack(read(0, _HEADER.size))
    offsets, boundaries = _HEADER.size + 4 * sequences, _HEADER.size + 12 * sequences
    start, end = (
        struct.unpack("<q", read(offsets + 8 * each, 8))[0] if each < sequences else data_bytes
        for each in struct.unpack("<qq", read(boundaries + 8 * number, 16))
    )
    return start, end, _TYPES[code]


def _damaged(index: Path, cause: str) -> UserError:
    return UserError(
        f"{index} is damaged or mismatched: {cause}. Copy both files of the pair again."
    )


def write_pair(index: Path, documents: Iterable[Sequence[int]], vocab_size: int) -> int:
    """Returns the number of tokens."""
    code, counts = 8 if vocab_size < 65_500 else 4, []
    kind = np.dtype(_TYPES[code])
    with replacing(data_file(index)) as data:
        for tokens in documents:
            data.write(np.array(tokens, kind).tobytes())
            counts.append(len(tokens))
    lengths = np.array(counts, np.int64)
    with replacing(index) as file:
        file.write(_HEADER.pack(_MAGIC, 1, code, len(counts), len(counts) + 1))
        file.write(lengths.astype("<i4").tobytes())
        file.write(((lengths.cumsum() - lengths) * kind.itemsize).astype("<i8").tobytes())
        file.write(np.arange(len(counts) + 1, dtype="<i8").tobytes())
    return sum(counts)
