"""Writes that survive a kill, and the cache folder."""

import glob
import json
import math
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from bytelatent.core.errors import UserError

Row = dict[str, Any]


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that takes the place of `path` only once it is whole."""
    # A name may be near the file system's limit of 255 bytes already.
    unfinished = path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex}")
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(unfinished)):
            error.filename, error.filename2 = str(path), None  # The user knows no other name.
        raise
    finally:
        unfinished.unlink(missing_ok=True)


def remove_unfinished(path: Path) -> None:
    """Those that `replacing` had open when its process was killed."""
    for unfinished in path.parent.glob(f".{glob.escape(path.name[:50])}.{'[0-9a-f]' * 32}"):
        unfinished.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, value: object) -> None:
    write_file(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Restore the file from a copy.") from None


def read_rows(path: Path) -> list[Row]:
    """The rows of one of our JSONL files, less a last one that a kill left unfinished."""
    if not path.exists():
        return []
    rows = []
    lines = path.read_bytes().split(b"\n")
    for number, line in enumerate(lines, 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError:
            if number < len(lines):
                raise UserError(f"{path}, line {number} is not JSON. Mend or delete it.") from None
    return rows


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    write_file(path, "".join(map(_line, rows)))


def append_rows(path: Path, rows: Iterable[Row]) -> None:
    with path.open("a") as file:
        file.writelines(map(_line, rows))


def _line(row: Row) -> str:
    # JSON has no NaN or infinity.
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in row.items()
    }
    return json.dumps(finite) + "\n"


def cache_dir(*parts: str) -> Path:
    """A folder for what can be rebuilt. It lies outside the data, which may be read-only."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bytelatent"
    folder = Path(os.environ.get("BYTELATENT_CACHE") or default, *parts).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create the cache folder {folder}: {error.strerror}. "
            "Set BYTELATENT_CACHE to a folder that you can write."
        ) from None
    return folder
