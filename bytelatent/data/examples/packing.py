"""Best-fit packing, longest first, at a cost that follows the lengths and not the examples.

A mix may repeat a source a million times in an epoch. But rows with the same gap take examples of
the same length in the same way, so they are filled a range of rows at a time.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple


class _Filling(NamedTuple):
    """In turn, each of the rows takes the next examples of one length."""

    rows: range
    length: int
    first: int
    """The first that is taken, counted among the examples of that length."""
    each_row: int
    earlier: "_Filling | None"


class _Group(NamedTuple):
    """Rows that were filled alike, in the order in which they got their gap."""

    rows: range
    latest: _Filling | None


class Packing:
    """No example is cut. Of the rows that fit one best, the one that was filled last takes it."""

    def __init__(self, counts: Mapping[int, int], room: int) -> None:
        """`counts` maps each length to the number of examples that have it."""
        self._room, self.rows = room, 0
        self._by_gap: dict[int, list[_Group]] = defaultdict(list)
        self._gaps: list[int] = []  # those that some row has, in order
        for length in sorted(counts, reverse=True):
            placed = 0
            while placed < counts[length]:
                placed += self._fill(length, placed, counts[length] - placed)
        groups = (group for stack in self._by_gap.values() for group in stack)
        self._groups = sorted(groups, key=_lowest_row)

    def __getitem__(self, row: int) -> list[tuple[int, int]]:
        """Each example's length, and its number among those of that length. Longest first."""
        filling = self._groups[bisect_right(self._groups, row, key=_lowest_row) - 1].latest
        examples: list[tuple[int, int]] = []
        while filling:
            first = filling.first + filling.rows.index(row) * filling.each_row
            examples[:0] = ((filling.length, first + n) for n in range(filling.each_row))
            filling = filling.earlier
        return examples

    def _fill(self, length: int, first: int, left: int) -> int:
        """Places some of the `left` examples, and returns how many."""
        at = bisect_left(self._gaps, length)
        gap = self._gaps[at] if at < len(self._gaps) else self._room
        each_row = min(left, max(1, gap // length))
        if at < len(self._gaps):
            rows, earlier = self._take_rows(at, left // each_row)
        else:
            rows, earlier = range(self.rows, self.rows + left // each_row), None
            self.rows = rows.stop
        gap -= each_row * length
        if not self._by_gap[gap]:
            insort(self._gaps, gap)
        self._by_gap[gap].append(_Group(rows, _Filling(rows, length, first, each_row, earlier)))
        return len(rows) * each_row

    def _take_rows(self, at: int, most: int) -> _Group:
        """Of the gap number `at`, the latest first."""
        stack = self._by_gap[self._gaps[at]]
        rows, latest = stack.pop()
        if len(rows) > most:
            stack.append(_Group(rows[:-most], latest))
        if not stack:
            del self._gaps[at]
        return _Group(rows[::-1][:most], latest)


def _lowest_row(group: _Group) -> int:
    return min(group.rows[0], group.rows[-1])
