"""Reads a step's rows again, and tells which document each of their tokens came from."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from bytelatent.data.lanes import Lane, Mixture, OpenDocuments, Packed, Tokens
from bytelatent.data.position import starting_position
from bytelatent.data.sources import MARK


class Piece(NamedTuple):
    """The part of one document that lies in a row."""

    source: str | None
    """None for the last token of a source that has left the mix."""
    document: int | str | None
    """Its number in the source, from 0. For an example of post-training, its file and line."""
    tokens: list[int]


class SeenRow(NamedTuple):
    number: int
    """Within the global batch."""
    pieces: list[Piece]
    targets: list[int]


class _NotingDocuments(OpenDocuments):
    """For one lane. Remembers each that it opens."""

    def __init__(self, mixture: Mixture) -> None:
        super().__init__(mixture)
        self.opened: list[tuple[str, int]] = []

    def tokens_at(self, source: str, place: int) -> Tokens:
        if len(tokens := super().tokens_at(source, place)):
            self.opened.append((source, self.mixture.number_at(source, place)))
        return tokens


def replay(
    mixture: Mixture,
    saved: Mapping[str, Any],
    updates: int,
    rows: Collection[int] | None,
    has_marks: bool,
) -> list[SeenRow]:
    """Of the update that is the `updates`-th after the `saved` position."""
    position, config = starting_position(mixture, saved), mixture.config
    mixture = replace(mixture, first_names=position.first_names)
    turns, first = [], position.next_lane
    for batches in range(position.batches, position.batches + updates):
        turns.append((mixture.shares_after(batches), due := config.lanes_after(batches, first)))
        first = (first + len(due)) % config.rows_per_update

    seen = []
    for number, lane_number in enumerate(due):
        if rows is not None and number not in rows:
            continue
        documents = _NotingDocuments(mixture)
        lane = Lane(documents, lane_number, position.lanes[lane_number])
        for shares, lanes in turns:
            if lane_number in lanes:
                row = lane.next_row(shares)
        if has_marks:
            row[0] %= MARK
        seen.append(_cut_into_pieces(number, row, documents.opened, config.seq_len))
    return seen


def _cut_into_pieces(
    number: int, row: Packed, opened: list[tuple[str, int]], seq_len: int
) -> SeenRow:
    """The row ends in the last document that was `opened`, so its pieces are named from the end."""
    tokens = row[0]
    bounds = list(pairwise(sorted({0, *np.flatnonzero(row[1]).tolist(), len(tokens)})))
    origins = [*[(None, None)] * len(bounds), *opened][-len(bounds) :]
    pieces = [
        Piece(source, document, tokens[start : min(stop, seq_len)].tolist())
        for (source, document), (start, stop) in zip(origins, bounds, strict=True)
        if start < seq_len
    ]
    return SeenRow(number, pieces, tokens[1 : seq_len + 1].tolist())
