"""Reads and cuts a run's JSONL tables, which may be too long to load.

Their rows are in order of step, so most of what is asked of them lies at their end.
"""

import io
import json
import os
import shutil
from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import BinaryIO

from bytelatent.core.errors import UserError
from bytelatent.system.files import Row


def rows_backwards(path: Path) -> Iterator[tuple[Row, int]]:
    """From the last row to the first, each with the offset at which its line ends.

    A last line that a kill left unfinished is passed over.
    """
    if not path.exists():
        return
    with path.open("rb") as file:
        end = file.seek(0, os.SEEK_END)
        while end:
            start = _start_of_line(file, end)
            file.seek(start)
            if row := _parse(file.read(end - start), path, start):
                yield row, end
            end = start


def _start_of_line(file: BinaryIO, end: int) -> int:
    """Of the line that ends at `end`, after its own line break."""
    stop = end - 1
    while stop:
        start = file.seek(max(0, stop - io.DEFAULT_BUFFER_SIZE))
        if (line_break := file.read(stop - start).rfind(b"\n")) >= 0:
            return start + line_break + 1
        stop = start
    return 0


def rows_from(path: Path, offset: int = 0) -> Iterator[Row]:
    for start, line in _lines(path, offset):
        if row := _parse(line, path, start):
            yield row


def rows_within(path: Path, steps: range) -> Iterator[Row]:
    """It finds the first by bisection, so a long table takes no longer than a short one."""

    def first_step_from(offset: int) -> int:
        rows = rows_from(path, start_of_line(offset))
        return next((row["step"] for row in rows), steps.start)

    def start_of_line(offset: int) -> int:
        with path.open("rb") as file:
            return _start_of_line(file, offset + 1)

    size = path.stat().st_size if path.exists() else 0
    offset = bisect_left(range(size), steps.start, key=first_step_from)
    return takewhile(lambda row: row["step"] < steps.stop, rows_from(path, offset))


def last_row(path: Path) -> Row:
    """Empty if there is none."""
    return next((row for row, _ in rows_backwards(path)), {})


def rows_of_last_step(path: Path) -> list[Row]:
    step = last_row(path).get("step")
    rows = (row for row, _ in rows_backwards(path))
    return list(takewhile(lambda row: row["step"] == step, rows))[::-1]


def count_lines(path: Path) -> int:
    return sum(1 for _ in _lines(path))


def evenly_spaced_rows(path: Path, stride: int) -> list[Row]:
    """Every `stride`-th row, and the last. The others are not parsed."""
    lines = islice(_lines(path), 0, None, stride)
    rows = [row for start, line in lines if (row := _parse(line, path, start))]
    if stride > 1 and rows[-1:] != [last := last_row(path)]:
        rows.append(last)
    return rows


def last_rows(path: Path, count: int) -> Iterator[Row]:
    """The newest first."""
    return islice((row for row, _ in rows_backwards(path)), count)


def end_of_step(path: Path, step: int) -> int:
    """The offset at which the rows up to `step` end."""
    return next((end for row, end in rows_backwards(path) if row["step"] <= step), 0)


def move_end(path: Path, offset: int, archive: Path) -> None:
    """Cuts the table at `offset`, once what follows has been added to `archive`."""
    with path.open("r+b") as table:
        if offset < table.seek(0, os.SEEK_END):
            archive.parent.mkdir(parents=True, exist_ok=True)
            with archive.open("a+b") as kept:
                table.seek(offset)
                shutil.copyfileobj(table, kept)
                _end_last_line(kept)
            table.truncate(offset)
        _end_last_line(table)


def _end_last_line(file: BinaryIO) -> None:
    """An editor may leave the line break out, and the next row would join that line."""
    if size := file.seek(0, os.SEEK_END):
        file.seek(size - 1)
        if file.read(1) != b"\n":
            file.write(b"\n")


def _lines(path: Path, offset: int = 0) -> Iterator[tuple[int, bytes]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            yield offset, line
            offset += len(line)


def _parse(line: bytes, path: Path, offset: int) -> Row | None:
    """None for a blank line, and for an unfinished last one."""
    try:
        row = json.loads(line)
    except ValueError:
        if not line.strip() or not line.endswith(b"\n"):
            return None
        raise _bad_line(path, offset, "is not JSON") from None
    if not (isinstance(row, dict) and isinstance(row.get("step"), int)):
        raise _bad_line(path, offset, "has no step, so no run wrote it")
    return row


def _bad_line(path: Path, offset: int, fault: str) -> UserError:
    number = 1 + sum(1 for _ in takewhile(lambda line: line[0] < offset, _lines(path)))
    return UserError(f"{path}, line {number} {fault}. Mend or delete it.")
