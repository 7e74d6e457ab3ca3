"""Which files a source's name stands for. Only their names are looked at."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from bytelatent.core.errors import UserError, did_you_mean
from bytelatent.data import embedded
from bytelatent.data.formats.reading import EXTENSION, format_of

logger = logging.getLogger(__name__)

_HIDDEN = re.compile(r"\.|~\$|__MACOSX$")
_NOT_DATA = re.compile(
    r".*\.(tmp|part|partial|incomplete)\.[^.]*(\.gz|\.zstd?)?|readme\.(md|txt)"
    r"|(dataset_infos?|dataset_dict|state)\.json",  # which Hugging Face's datasets writes
    re.IGNORECASE,
)


def locate(root_dir: str, name: str) -> Path:
    if root_dir == embedded.CORPUS:
        # Other names are found from the current folder, so any experiment takes a user's file.
        root_dir = str(embedded.corpus()) if name in embedded.SOURCES else "."
    return (Path(root_dir).expanduser() / Path(name).expanduser()).absolute()


def find_files(name: str, path: Path) -> tuple[list[Path], list[Path]]:
    """Those for training, and those for validation."""
    if path.is_dir():
        return _in_folder(name, path)
    if path.suffix == ".bin" or not path.exists():  # a Megatron prefix, or the pair's other half
        index = path.with_name(f"{path.name.removesuffix('.bin')}.idx")
        if path.exists() or index.exists() or index.with_suffix(".bin").exists():
            path = index
        else:
            others = [*(each.name for each in path.parent.glob("*")), *embedded.SOURCES]
            hint = did_you_mean(path.name, [other for other in others if other != path.name])
            raise UserError(
                f"The source {name} is missing: there is no {path}.{hint} It should be a file, "
                f"or a folder of files such as {path.name}.chunk.00.jsonl. Put it there "
                "(apps.prepare fetches some), or set data.root_dir or data.sources."
            )
    held_out = path.with_name(EXTENSION.sub(r".val\g<0>", path.name))
    return [path], [held_out] if held_out != path and held_out.is_file() else []


def _in_folder(name: str, folder: Path) -> tuple[list[Path], list[Path]]:
    files = sorted(_walk(folder))
    known = [file for file in files if format_of(file.name)]
    # Text beside records is a note on them, and records beside tokens are their origin.
    rank = {"megatron": 2, "text": 0}
    best = max((rank.get(str(format_of(file.name)), 1) for file in known), default=0)
    usable = [file for file in known if rank.get(str(format_of(file.name)), 1) == best]
    validation = [file for file in usable if ".val." in file.name.lower()]
    others = [file for file in usable if ".val." not in file.name.lower()]
    training = [file for file in others if ".chunk." in file.name.lower()] or others
    if not training:
        raise UserError(
            f"The source {name} is empty: {folder} has no file to train on. Add JSON, CSV, "
            "Parquet, Arrow, text or Megatron files, or take the source out of data.sources."
        )
    read = {*training, *validation}
    read |= {file.with_suffix(".bin") for file in read if file.suffix == ".idx"}
    if unread := [str(file.relative_to(folder)) for file in files if file not in read]:
        listing = ", ".join(unread[:5]) + (", ..." if len(unread) > 5 else "")
        logger.warning("In %s, %d file(s) are not read: %s", folder, len(unread), listing)
    return training, validation


def _walk(top: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.")

    seen = set()
    for parent, folders, files in os.walk(top, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # through a link
            folders[:], files = [], []
        seen.add(real)
        folders[:] = sorted(folder for folder in folders if not _HIDDEN.match(folder))
        for file in files:
            if not (_HIDDEN.match(file) or _NOT_DATA.fullmatch(file)):
                yield Path(parent, file)
