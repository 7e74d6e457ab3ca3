"""Lanes: one independent packer for each row of the global batch.

A source is an endless stream of shuffled passes. Lane i of L takes its documents i, i + L, ...
and mixes, tokenizes and packs them alone. So a row's tokens depend on no rank and on no worker.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from bytelatent.core.errors import UserError
from bytelatent.core.seeds import derive_seed
from bytelatent.data.config import DataConfig
from bytelatent.data.lane_states import LaneState
from bytelatent.data.long_documents import BLOCK_TOKENS, LongDocument, TokenFile
from bytelatent.data.permutation import permute
from bytelatent.data.sources import Documents
from bytelatent.data.tokenizers import Tokenizer

_TYPICAL_DOCUMENT_TOKENS = 1024
_MOST_EMPTY_DOCUMENTS_IN_A_ROW = 10_000

# [2, seq_len + n_views - 1]: token ids, and 1 where a document starts.
Packed = NDArray[np.int32]
Tokens = NDArray[np.int32] | LongDocument


@dataclass(frozen=True)
class Mixture:
    """What all lanes of a run have in common."""

    config: DataConfig
    documents: Mapping[str, Documents]
    tokenizer: Tokenizer
    seed: int
    first_names: Mapping[str, str] = field(default_factory=dict)
    """Of renamed sources. All that follows from a name follows from the first."""

    def shares_after(self, batches: int) -> dict[str, float]:
        """In the order that breaks ties between their clocks."""
        shares = self.config.shares_after(batches)
        return {source: shares[source] for source in sorted(shares, key=self._first_name)}

    def number_at(self, source: str, place: int) -> int:
        """Of the document at that place in the source's stream."""
        size = len(self.documents[source])
        pass_number, index = divmod(place, size)
        order = derive_seed(self.seed, "order", self._first_name(source), pass_number)
        return permute(index, size, order)

    def tokens_of(self, source: str, number: int) -> NDArray[np.int32]:
        document = self.documents[source][number]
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
        clocks = {}
        for source, share in shares.items():
            draw = derive_seed(self.seed, "mix", self._first_name(source), lane)
            clocks[source] = draw % _TYPICAL_DOCUMENT_TOKENS / share
        return clocks

    def _first_name(self, source: str) -> str:
        return self.first_names.get(source, source)


class OpenDocuments:
    """Tokenizes for the lanes of one process. They share the long documents, which lie on disk."""

    def __init__(self, mixture: Mixture) -> None:
        self.mixture, self._file = mixture, TokenFile()
        self._long: WeakValueDictionary[tuple[str, int], LongDocument] = WeakValueDictionary()

    def tokens_at(self, source: str, place: int) -> Tokens:
        key = source, self.mixture.number_at(source, place)
        if (document := self._long.get(key)) is None:
            tokens = self.mixture.tokens_of(*key)
            if len(tokens) <= BLOCK_TOKENS:
                return tokens
            document = self._long[key] = self._file.store(tokens)
        return document


class Lane:
    def __init__(self, documents: OpenDocuments, number: int, state: LaneState) -> None:
        self._documents, self._mixture, self._number = documents, documents.mixture, number
        self.state = state
        self._document: Tokens = np.empty(0, np.int32)
        if state.open_document is not None:
            self._document = documents.tokens_at(*state.open_document[:2])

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
            self._document = self._documents.tokens_at(source, place)
            if len(self._document):
                state.clocks[source] += len(self._document) / state.shares[source]
                return source, place
        raise UserError(f"The documents of the source {source} give no tokens. Check their text.")
