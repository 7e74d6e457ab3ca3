"""The tokens of long documents, kept on the disk for as long as a lane reads them.

Every lane has a document open. In memory they would take the lanes times the longest document.
"""

import os
import tempfile
import weakref
from functools import cached_property
from itertools import count

import numpy as np
from numpy.typing import NDArray

from bytelatent.core.errors import UserError

BLOCK_TOKENS = 2**16  # A document of more than one block is long.
_TOKEN_BYTES = 4


class TokenFile:
    """Blocks of tokens in one file. It has no name, so not even a kill leaves it behind."""

    def __init__(self) -> None:
        self._unused_blocks = count()
        self._freed_blocks: list[int] = []

    def store(self, tokens: NDArray[np.int32]) -> "LongDocument":
        """Its blocks are used again once nothing refers to it."""
        blocks = []
        for start in range(0, len(tokens), BLOCK_TOKENS):
            block = self._freed_blocks.pop() if self._freed_blocks else next(self._unused_blocks)
            self._write(block, tokens[start : start + BLOCK_TOKENS].astype(np.int32).tobytes())
            blocks.append(block)
        document = LongDocument(self, blocks, len(tokens))
        weakref.finalize(document, self._freed_blocks.extend, blocks)
        return document

    def read(self, block: int, start: int, stop: int) -> NDArray[np.int32]:
        offset = (block * BLOCK_TOKENS + start) * _TOKEN_BYTES
        content = os.pread(self._descriptor, (stop - start) * _TOKEN_BYTES, offset)
        return np.frombuffer(content, np.int32)

    def _write(self, block: int, content: bytes) -> None:
        offset = block * BLOCK_TOKENS * _TOKEN_BYTES
        try:
            while content:
                written = os.pwrite(self._descriptor, content, offset)
                content, offset = content[written:], offset + written
        except OSError as error:
            raise UserError(
                f"Cannot write the tokens of a long document into {tempfile.gettempdir()}: "
                f"{error.strerror}. Make room, or set TMPDIR to another folder."
            ) from None

    @cached_property
    def _descriptor(self) -> int:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, descriptor)
        return descriptor


class LongDocument:
    def __init__(self, file: TokenFile, blocks: list[int], length: int) -> None:
        self._file, self._blocks, self._length = file, blocks, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, part: slice) -> NDArray[np.int32]:
        start, stop, _ = part.indices(self._length)
        pieces = [np.empty(0, np.int32)]
        while start < stop:
            number, within = divmod(start, BLOCK_TOKENS)
            size = min(stop - start, BLOCK_TOKENS - within)
            pieces.append(self._file.read(self._blocks[number], within, within + size))
            start += size
        return np.concatenate(pieces)
