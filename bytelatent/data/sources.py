"""A source's documents, numbered across its files."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from bytelatent.core.errors import UserError
from bytelatent.data import hub_sets
from bytelatent.data.config import SourcesConfig
from bytelatent.data.discovery import find_files, locate, read_summary
from bytelatent.data.formats.reading import Skipped, format_of
from bytelatent.data.indexes import Contents, Document, Index, indexes_of
from bytelatent.data.tokenizers import ByteTokenizer
from bytelatent.system.host import usable_cores

logger = logging.getLogger(__name__)

_BYTES_WORTH_A_PROCESS = 2**28
_TRAINING, _VALIDATION = 0, 1
MARK = ByteTokenizer.vocab_size  # Prepared data adds this to the id of a byte that it marks.
MARKER_KEY = "patcher"  # In its summary. Stored sources have this name.


class Documents:
    def __init__(
        self,
        indexes: Sequence[Index],
        split: Sequence[float] = (1,),
        part: int = 0,
        strips_marks: bool = False,
    ) -> None:
        """Of the stretch number `part`, among stretches with the shares in `split`."""
        self._indexes, self._strips_marks = indexes, strips_marks
        self._firsts = [0, *accumulate(map(len, indexes))]
        self._numbers = range(*cuts_of(self._firsts[-1], split)[part : part + 2])

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, number: int) -> Document:
        number = self._numbers[number]
        index = bisect_right(self._firsts, number) - 1
        document: Any = self._indexes[index][number - self._firsts[index]]
        return document % MARK if self._strips_marks else document

    @property
    def size(self) -> tuple[float, float]:
        """Bytes of text, and tokens of data that is tokenized. Of a split, by its share."""
        summaries = [index.summary for index in self._indexes]
        share = len(self) / max(1, self._firsts[-1])
        text_bytes = sum(summary.text_bytes for summary in summaries)
        return share * text_bytes, share * sum(summary.tokens for summary in summaries)

    @property
    def fingerprint(self) -> str:
        """Equal for the same documents in the same order, however they are stored."""
        contents = sum((index.summary.contents for index in self._indexes), Contents())
        return f"{contents.ordered % 2**64:016x}"


def cuts_of(size: int, split: Sequence[float]) -> list[int]:
    """Rounded as Megatron does, so that the same documents are held out."""
    ends = list(accumulate(round(share / sum(split) * size) for share in split))
    return [0, *(max(0, end - ends[-1] + size) for end in ends)]


@dataclass(frozen=True)
class Source:
    name: str
    training: list[Path]
    validation: list[Path]
    config: SourcesConfig

    @classmethod
    def find(cls, name: str, config: SourcesConfig) -> "Source":
        path = locate(config.root_dir, name)
        is_the_hubs = config.root_dir == hub_sets.ROOT and not path.exists()
        if is_the_hubs and format_of(name) is None:
            return cls(name, *hub_sets.fetch(name), config)
        return cls(name, *find_files(name, path), config)

    @property
    def has_validation(self) -> bool:
        return bool(self.validation or (self.config.split and self.config.split[_VALIDATION]))

    @cached_property
    def prepared(self) -> dict[str, Any]:
        """What apps.prepare has noted of it."""
        return read_summary(self.training[0].parent)

    @property
    def marker(self) -> dict[str, Any] | None:
        """Describes what marked some of its bytes when it was prepared, if anything did."""
        return self.prepared.get(MARKER_KEY)

    def open_training(
        self, vocab_size: int, rank: int = 0, ranks: int = 1, keeps_marks: bool = False
    ) -> Documents:
        """Ranks start indexing at different files, and so share the work."""
        indexes = self._indexes(self.training, vocab_size, rank / ranks)
        split = None if self.validation else self.config.split
        strips = bool(self.marker) and not keeps_marks
        return self._filled(Documents(indexes, split or (1,), _TRAINING, strips), self.training)

    def open_validation(self, vocab_size: int) -> Documents:
        paths = self.validation or self.training
        split, part = ((1,), 0) if self.validation else (self.config.split or (), _VALIDATION)
        documents = Documents(self._indexes(paths, vocab_size), split, part, bool(self.marker))
        return self._filled(documents, paths)

    def _indexes(self, paths: Sequence[Path], vocab_size: int, start: float = 0) -> list[Index]:
        indexes = indexes_of(paths, self.config)
        first = int(start * len(indexes))
        _build([index for index in indexes[first:] + indexes[:first] if not index.is_built])
        skipped = sum((index.summary.skipped for index in indexes), Skipped())
        skipped.check(self.config)
        if skipped:
            logger.warning("The source %s: skipping %s", self.name, skipped)
        vocab_size = 2 * MARK if self.marker else vocab_size
        for index in indexes:
            if outside := [id_ for id_ in index.summary.id_range if not 0 <= id_ < vocab_size]:
                raise UserError(
                    f"{index.paths[-1]} has the token id {outside[0]}, and the vocabulary has "
                    f"{vocab_size}. Set data.tokenizer to its own, or raise model.vocab_size."
                )
        return indexes

    def _filled(self, documents: Documents, paths: Sequence[Path]) -> Documents:
        if len(documents):
            return documents
        is_split = self.config.split and not self.validation
        raise UserError(
            f"The source {self.name} is empty: there is no text in {', '.join(map(str, paths[:3]))}"
            f"{', or too little for data.split' if is_split else ''}. "
            'Add documents, as in {"text": "..."}, or take the file away.'
        )


def find_sources(names: Sequence[str], config: SourcesConfig) -> dict[str, Source]:
    """Reports everything that is missing at once."""
    found, problems = {}, []
    for name in names:
        try:
            found[name] = Source.find(name, config)
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("\n".join(problems))
    return found


def _build(indexes: list[Index]) -> None:
    size = sum(index.size for index in indexes)
    processes = min(usable_cores(), len(indexes), size // _BYTES_WORTH_A_PROCESS)
    if processes:
        logger.info("Indexing %.1f GB. This happens once.", size / 1e9)
    if processes > 1:
        from joblib import Parallel, delayed

        Parallel(processes)(delayed(index.build)() for index in indexes)
    else:
        for index in indexes:
            index.build()
