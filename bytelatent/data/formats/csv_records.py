"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain

from bytelatent.data.formats.streams import (
    BadRecord,
    Record,
    Stream,
    blocks,
    decode,
    split_lines,
    too_large,
)
from bytelatent.data.formats.tables import check_names

# Excel's way to state the delimiter, in a line of its own above the header.
_SEP_LINE = re.compile(r'\ufeff?"?sep=([^\w"\r\n])"?[,;\t]*\s*', re.IGNORECASE)


class WrongHeader(BadRecord):
    """The line that was taken as the header is not one, so no row of the file can be read."""


def read_csv(
    stream: Stream,
    limit: int,
    wanted: Sequence[str],
    unique: Collection[str],
    is_tsv: bool,
    on_repeat: Callable[[], None],
) -> Iterator[Record]:
    """Calls `on_repeat` for each repetition of the header, as files that were joined have."""
    rows, header = _Rows(stream.file, limit, is_tsv), None
    for number, row, problem in rows:
        is_blank = not any(map(str.strip, row))
        is_sep_line = row and "sep=" in row[0][:7] and _SEP_LINE.fullmatch(rows.delimiter.join(row))
        if is_blank or is_sep_line:
            continue
        if header is None:
            check_names([name.strip().lower() for name in row], unique)
            header = _Header(number, row, rows.delimiter, wanted)
        elif header.is_repeated_in(number, row):
            on_repeat()
        else:
            problem = problem or header.find_misfit(row)
            yield Record(number, problem or header.fields_of(row))


class _Header:
    def __init__(self, line: int, row: list[str], delimiter: str, wanted: Sequence[str]) -> None:
        self._line, self._delimiter, self._wanted = line, delimiter, wanted
        self._names = [name.strip() for name in row]
        self._folded = _folded(row)
        self._longest = max(map(len, row)) + 8

    def fields_of(self, row: list[str]) -> dict[str, str]:
        """Spreadsheets write columns that have neither a name nor values."""
        return {name: cell for name, cell in zip(self._names, row, strict=False) if name or cell}

    def is_repeated_in(self, line: int, row: list[str]) -> bool:
        if len(row[0]) > self._longest or len(row[-1]) > self._longest:
            return False
        names = _folded(row)
        if names != self._folded and sorted(names) == sorted(self._folded):
            raise ValueError(
                f"line {line} is a second header, with the columns in another order. "
                "Keep the tables in separate files"
            )
        return names == self._folded

    def find_misfit(self, row: list[str]) -> BadRecord | None:
        columns = len(self._names)
        if self._wanted and not any(name.lower() in self._folded for name in self._wanted):
            return WrongHeader(
                f"{self._shown()}. It has no column {' or '.join(map(repr, self._wanted))}. "
                "Delete any lines above the true header, add a header, or set data.text_field."
            )
        cells = row if self._names[0] else row[1:]  # pandas gives its index a column and no name
        if not self._wanted and len(self._folded) == 1 and sum(map(bool, cells)) > 1:
            return WrongHeader(
                f"{self._shown()}. It names one column, and this row has {len(row)} cells. Delete "
                f"any lines above the true header, or put quotes around text with "
                f"{self._delimiter!r}."
            )
        if any(row[columns:]) or len(row) < columns:
            return BadRecord(
                f"it has {len(row)} cell(s), and the header has {columns} ({self._shown()}). "
                f"Put quotes around text with {self._delimiter!r} or line breaks."
            )
        if self._delimiter == "\t" and any(_holds_whole_rows(cell, columns) for cell in row):
            return BadRecord("a quote has swallowed rows. Quote cells that hold quotes.")
        return None

    def _shown(self) -> str:
        text = self._delimiter.join(self._names)
        return f"line {self._line} was taken as the header: {text[:200]!r}"


def _folded(row: list[str]) -> list[str]:
    """The names in it. A byte-order mark in front of a cell leaves its quotes in place."""
    return [name for cell in row if (name := cell.strip().strip('\ufeff"').lower())]


def _holds_whole_rows(cell: str, columns: int) -> bool:
    """Many programs write TSV without quoting, and there an opening quote means nothing."""
    later = cell.split("\n")[1:]
    are_rows = (line.count("\t") == columns - 1 and line[0] != "\t" for line in later)
    return columns > 1 and bool(later) and all(are_rows)


class _Rows:
    """Each row's line and cells, and what is wrong with its bytes, in the header's dialect."""

    def __init__(self, file: io.BufferedReader, limit: int, is_tsv: bool) -> None:
        self._limit = limit
        self._problem: BadRecord | None = None
        self._row_line = 1
        self._row_bytes = 0
        """Of the blocks that lie wholly within the row that is being read."""
        remaining = chain.from_iterable(self._decoded(file))
        opening, header, stated = [], "", None
        for line in remaining:
            opening.append(line)
            self._row_bytes = 0
            if match := _SEP_LINE.fullmatch(line):
                stated, opening[-1] = match[1], "\n"
            elif line.strip():
                header = line
                break
        self.delimiter = stated or max("\t,;" if is_tsv else ",;\t", key=header.count)
        self._has_cr_line_ends = header.endswith("\r")
        is_spaced = 0 < header.count(self.delimiter) == header.count(f"{self.delimiter} ")
        self._reader = csv.reader(
            chain(opening, remaining),
            delimiter=self.delimiter,
            skipinitialspace=is_spaced,
            strict=True,
        )

    def __iter__(self) -> Iterator[tuple[int, list[str], BadRecord | None]]:
        while (row := self._next_row()) is not None:
            if sum(map(len, row)) > self._limit:
                raise self._too_large()
            if self._has_cr_line_ends:
                row = [cell.replace("\r", "\n") for cell in row]
            yield self._row_line, row, self._problem
            self._row_line, self._row_bytes, self._problem = self._reader.line_num + 1, 0, None

    def _next_row(self) -> list[str] | None:
        usual_limit = csv.field_size_limit(self._limit)  # It is the whole process's.
        try:
            return next(self._reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise self._too_large() from None
            raise ValueError(f"line {self._row_line}: not valid CSV ({error})") from None
        finally:
            csv.field_size_limit(usual_limit)

    def _decoded(self, file: io.BufferedReader) -> Iterator[Iterator[str]]:
        """A block at a time, so that the lines of a long row pass through no code of ours."""
        for _, block in blocks(file, self._limit):
            if block is None:
                raise self._too_large()
            row_line = self._row_line
            try:
                yield io.StringIO(decode(block).replace("\r\n", "\n"), newline="")
            except BadRecord:
                yield map(self._decoded_line, split_lines(block))
            self._row_bytes += len(block) if row_line == self._row_line else 0
            if self._row_bytes > self._limit:
                raise self._too_large()

    def _decoded_line(self, line: bytes) -> str:
        try:
            text = decode(line)
        except BadRecord as problem:
            self._problem, text = problem, line.decode(errors="replace")
        return text.replace("\r\n", "\n")

    def _too_large(self) -> ValueError:
        """Not a bad record, since its quotes are unknown, and so is where the next row starts."""
        remedy = "Close any quote that is left open, split it"
        return ValueError(f"line {self._row_line}: {too_large(self._limit, remedy)}")
