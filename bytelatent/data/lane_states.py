"""Where a lane stands, and the compact form in which checkpoints hold that.

A run has counters for each lane and source: three million of them for 1,024 rows of 1,000 sources.
"""

import base64
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from bytelatent.data.renaming import under_new_names


@dataclass(frozen=True)
class LaneState:
    """Where a lane stands between two rows."""

    cursors: dict[str, int]
    """Source -> the place in its stream of this lane's next document."""
    tokens: dict[str, int]
    """Source -> tokens packed into rows."""
    shares: dict[str, float] = field(default_factory=dict)
    """The mix of the last row."""
    clocks: dict[str, float] = field(default_factory=dict)
    """Source -> tokens taken, over its share. The source that is furthest behind goes next."""
    open_document: tuple[str, int, int] | None = None
    """The source, place and tokens used of the document that the last row ended in."""
    overlap: list[list[int]] = field(default_factory=lambda: [[], []])
    """The last row's look-ahead, with which the next begins, in the form of a `Packed` row."""

    def with_names(self, renamed: Mapping[str, str]) -> "LaneState":
        """`renamed` maps old names of sources to new ones."""
        opened = {self.open_document[0]: self.open_document[1:]} if self.open_document else {}
        documents = ((name, *place) for name, place in under_new_names(opened, renamed).items())
        return replace(
            self,
            cursors=under_new_names(self.cursors, renamed),
            tokens=under_new_names(self.tokens, renamed),
            shares=under_new_names(self.shares, renamed),
            clocks=under_new_names(self.clocks, renamed),
            open_document=next(documents, None),
        )


def pack_counters(state: LaneState, sources: Sequence[str], lanes: int) -> str:
    """Its cursors, tokens and clocks, exactly, in about five bytes a source.

    A clock is a count of tokens over a share, but for the rounding of its sum. So it is stored as
    that count, which is near the lane's own, and the few units of its last place that then differ.
    """
    cursors = np.array([state.cursors[name] for name in sources], np.int64)
    tokens = np.array([state.tokens[name] for name in sources], np.int64)
    shares = np.array([state.shares.get(name, 1.0) for name in sources])
    clocks = np.array([state.clocks.get(name, 0.0) for name in sources])
    counts = np.rint(clocks * shares).clip(max=2.0**62).astype(np.int64)
    rounding = clocks.view(np.int64) - (counts / shares).view(np.int64)
    rows = np.stack([cursors // lanes, cursors % lanes, tokens, counts - tokens, rounding])
    return base64.b64encode(b"".join(map(_compressed, rows))).decode()


def unpack_counters(
    text: str, sources: Sequence[str], shares: dict[str, float], lanes: int
) -> LaneState:
    content, rows = base64.b64decode(text), []
    while content:
        row, content = _decompressed(content)
        rows.append(row)
    turns, places, tokens, leads, rounding = rows
    near = (tokens + leads) / np.array([shares.get(name, 1.0) for name in sources])
    clocks = (near.view(np.int64) + rounding).view(np.float64).tolist()
    return LaneState(
        cursors=dict(zip(sources, (turns * lanes + places).tolist(), strict=True)),
        tokens=dict(zip(sources, tokens.tolist(), strict=True)),
        shares=shares,
        clocks={name: clock for name, clock in zip(sources, clocks, strict=True) if name in shares},
    )


def _compressed(numbers: NDArray[np.int64]) -> bytes:
    """With the sign in the lowest bit and like bytes together, the high bytes are runs of zeros."""
    unsigned = ((numbers << 1) ^ (numbers >> 63)).astype("<i8")
    return zlib.compress(unsigned.view(np.uint8).reshape(-1, 8).T.tobytes(), wbits=-15)


def _decompressed(content: bytes) -> tuple[NDArray[np.int64], bytes]:
    """The first row of numbers, and what follows it."""
    inflater = zlib.decompressobj(wbits=-15)
    planes = np.frombuffer(inflater.decompress(content), np.uint8).reshape(8, -1)
    unsigned = planes.T.copy().view("<u8")[:, 0]
    numbers = (unsigned >> 1).astype(np.int64) ^ -(unsigned & 1).astype(np.int64)
    return numbers, inflater.unused_data
