"""The size and hash of each file of a checkpoint."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import xxhash

FILE = "checksums.json"
Checksums = dict[str, tuple[int, str]]


def measure(folder: Path, files: Iterable[Path]) -> Checksums:
    return {str(file.relative_to(folder)): (file.stat().st_size, _hash(file)) for file in files}


def find_damage(folder: Path, share: slice) -> str | None:
    """Reads the `share` of the tensors' files. Of the others, which are large, it checks sizes."""
    try:
        listed = sorted(json.loads((folder / FILE).read_bytes()).items())
        unread = [name for name, _ in listed if name.endswith(".distcp")]
        del unread[share]
        for name, (size, digest) in listed:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                return f"{FILE} lists {name}, which lies outside the checkpoint"
            if (actual := (folder / name).stat().st_size) != size:
                return f"{name} has {actual} bytes instead of {size}"
            if name not in unread and _hash(folder / name) != digest:
                return f"{name} does not match its checksum"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, TypeError, AttributeError):
        return f"{FILE} is not as it was written"
    return None


def listed_files(folder: Path) -> set[str]:
    """Empty if the list cannot be read."""
    try:
        return {FILE, *json.loads((folder / FILE).read_bytes())}
    except (OSError, ValueError, TypeError):
        return set()


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
