"""Lanes: one independent packer for each row of the global batch.

A source is an endless stream of shuffled passes. Lane i of L takes its documents i, i + L, ...
and mixes, tokenizes and packs them alone. So a row's tokens depend on no rank and on no worker.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from bytelatent.core.errors import UserError
from bytelatent.core.seeds import derive_seed
from bytelatent.data.config import DataConfig
from bytelatent.data.permutation import permute
from bytelatent.data.sources import Documents
from bytelatent.data.tokenizers import Tokenizer

_TYPICAL_DOCUMENT_TOKENS = 1024
_MOST_EMPTY_DOCUMENTS_IN_A_ROW = 10_000


@dataclass(frozen=True)
class LaneState:
    """Where a lane stands between two rows. Checkpoints store it as JSON."""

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


# [2, seq_len + n_views - 1]: token ids, and 1 where a document starts.
Packed = NDArray[np.int32]


@dataclass(frozen=True)
class Mixture:
    """What all lanes of a run have in common."""

    config: DataConfig
    documents: Mapping[str, Documents]
    tokenizer: Tokenizer
    seed: int

    def tokens_at(self, source: str, place: int) -> NDArray[np.int32]:
        documents = self.documents[source]
        pass_number, index = divmod(place, len(documents))
        order = derive_seed(self.seed, "order", source, pass_number)
        document = documents[permute(index, len(documents), order)]
        if not isinstance(document, str):
            return document
        tokenizer, config = self.tokenizer, self.config
        body, first = tokenizer.encode_to_array(document), int(config.add_bos)
        tokens = np.empty(first + len(body) + config.add_eos, np.int32)
        tokens[first : first + len(body)] = body
        if config.add_bos and tokenizer.bos_id is not None:
            tokens[0] = tokenizer.bos_id
        if config.add_eos:
            tokens[-1] = tokenizer.eos_id
        return tokens

    def starting_clocks(self, lane: int, shares: Mapping[str, float]) -> dict[str, float]:
        """Staggered, or every lane would open with one document of each source, however rare."""
        return {
            source: derive_seed(self.seed, "mix", source, lane) % _TYPICAL_DOCUMENT_TOKENS / share
            for source, share in shares.items()
        }


class Lane:
    def __init__(self, mixture: Mixture, number: int, state: LaneState) -> None:
        self._mixture, self._number = mixture, number
        self.state = state
        self._document = np.empty(0, np.int32)
        if state.open_document is not None:
            self._document = mixture.tokens_at(*state.open_document[:2])

    def next_row(self, shares: dict[str, float]) -> Packed:
        """Leaves in `state` a new object, which describes the lane after this row."""
        config, old = self._mixture.config, self.state
        clocks = (
            old.clocks
            if shares == old.shares
            else self._mixture.starting_clocks(self._number, shares)
        )
        state = LaneState({**old.cursors}, {**old.tokens}, shares, {**clocks})
        source, place, used = old.open_document or ("", 0, 0)
        filled, length = len(old.overlap[0]), config.seq_len + config.n_views - 1
        row = np.zeros((2, max(length, filled)), np.int32)
        row[:, :filled] = old.overlap
        while filled < length:
            if used >= len(self._document):
                source, place = self._open_next_document(state)
                used, row[1, filled] = 0, 1
            piece = self._document[used : used + length - filled]
            row[0, filled : filled + len(piece)] = piece
            state.tokens[source] += len(piece)
            used, filled = used + len(piece), filled + len(piece)
        self.state = replace(
            state,
            open_document=(source, place, used) if source else None,
            overlap=row[:, config.seq_len :].tolist(),
        )
        return row[:, :length]

    def _open_next_document(self, state: LaneState) -> tuple[str, int]:
        source = min(state.shares, key=state.clocks.__getitem__)
        for _ in range(_MOST_EMPTY_DOCUMENTS_IN_A_ROW):
            place = state.cursors[source]
            state.cursors[source] += self._mixture.config.rows_per_update
            self._document = self._mixture.tokens_at(source, place)
            if len(self._document):
                state.clocks[source] += len(self._document) / state.shares[source]
                return source, place
        raise UserError(f"The documents of the source {source} give no tokens. Check their text.")
