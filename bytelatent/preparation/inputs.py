"""The files that a source is made from, here or at a URL."""

import random
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from bytelatent.core.errors import UserError
from bytelatent.data.discovery import choose_files, find_files
from bytelatent.data.formats.reading import EXTENSION, format_of
from bytelatent.system.files import replacing

# Preset -> the source's name, and its files.
PRESETS = {
    "dclm": ("dclm_baseline_1.0", "hf://datasets/mlfoundations/dclm-baseline-1.0/**/*.jsonl.zst"),
    "fineweb_edu": ("fineweb_edu", "hf://datasets/HuggingFaceFW/fineweb-edu/data/**/*.parquet"),
    "fineweb_edu_10bt": (
        "fineweb_edu_10bt",
        "hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT/*.parquet",
    ),
}


class InputFile(NamedTuple):
    location: str
    size: int
    version: int = 0
    """When a local one was last changed."""


def name_of(source: str) -> str:
    if source in PRESETS:
        return PRESETS[source][0]
    if source.startswith("hf://datasets/"):
        return source.rstrip("/").split("/")[3:5][-1].partition("@")[0]
    parts = PurePosixPath(source if "://" in source else Path(source).expanduser().resolve()).parts
    name = EXTENSION.sub("", next(part for part in reversed(parts) if "*" not in part))
    return re.sub(r"\.(val)(?=\.|$)", r"_\1", name, flags=re.IGNORECASE)  # or all would be held out


def list_inputs(source: str, most: int | None, seed: int) -> list[InputFile]:
    where = PRESETS[source][1] if source in PRESETS else source
    files = _list_remote(where) if "://" in where else _list_local(where)
    if tokenized := [file for file in files if format_of(file.location) == "megatron"]:
        raise UserError(f"{tokenized[0].location} is tokenized already. Train on it as it is.")
    return sorted(random.Random(seed).sample(files, min(most or len(files), len(files))))


def _list_local(source: str) -> list[InputFile]:
    path = Path(source).expanduser().absolute()
    if not path.exists():
        raise UserError(
            f"There is no {path}. A source is a file, a folder, a URL such as "
            f"hf://datasets/org/name, or one of: {', '.join(PRESETS)}."
        )
    try:
        found = [(file, file.stat()) for file in find_files(source, path)[0]]
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return [InputFile(str(file), status.st_size, status.st_mtime_ns) for file, status in found]


def _list_remote(url: str) -> list[InputFile]:
    import fsspec

    with _downloading(url):
        system, path = fsspec.url_to_fs(url)
        found = (system.glob if "*" in path else system.find)(path, detail=True)
    top = re.sub(r"/[^/]*\*.*", "", path).rstrip("/")
    sizes = {name: entry["size"] for name, entry in found.items() if entry["type"] == "file"}
    within = {
        name.removeprefix(f"{top}/").removeprefix(top) or name.rpartition("/")[2]: name
        for name in sizes
    }
    chosen = map(within.__getitem__, choose_files(url, within)[0])
    files = [InputFile(system.unstrip_protocol(name), sizes[name]) for name in chosen]
    if not files:
        raise UserError(f"{url} has no data files. Check the name, and log in if it is gated.")
    return files


def download(url: str, target: Path) -> None:
    import fsspec

    with _downloading(url), fsspec.open(url) as remote, replacing(target) as file:
        shutil.copyfileobj(remote, file, 2**24)


@contextmanager
def local_copy(location: str, scratch: Path) -> Iterator[Path]:
    """A download lasts only while it is read, so the raw corpus never lies whole on the disk."""
    if "://" not in location:
        yield Path(location)
        return
    copy = scratch / PurePosixPath(location).name
    try:
        download(location, copy)
        yield copy
    except UserError as error:
        raise UserError(str(error).replace(str(copy), location)) from None
    finally:
        copy.unlink(missing_ok=True)


@contextmanager
def _downloading(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # of the network, the server or the disk
        cause = str(error).strip().partition("\n")[0][:200]
        raise UserError(
            f"Cannot fetch {url}: {type(error).__name__}: {cause}\n"
            "Check the name and the network, and log in if it is gated. The same command goes on."
        ) from None
