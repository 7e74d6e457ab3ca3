"""Which files a source's name stands for. Only their names are looked at."""

import logging
import os
import re
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from bytelatent.core.errors import UserError, did_you_mean
from bytelatent.data import embedded, embedded_sums, hub_sets
from bytelatent.data.formats.reading import EXTENSION, format_of
from bytelatent.system.files import read_json

logger = logging.getLogger(__name__)

SUMMARY = ".prepared.json"  # which apps.prepare leaves in a source's folder
SUMMARY_VERSION = 1
_HIDDEN = re.compile(r"(^|/)(\.|~\$|__MACOSX(/|$))")
_SPLIT = re.compile(r"(^|/)(test|val|valid|validation|dev)[-./]", re.IGNORECASE)
_NOT_DATA = re.compile(
    r".*\.(tmp|part|partial|incomplete)\.[^.]*(\.gz|\.zstd?)?|readme\.(md|txt)"
    r"|(dataset_infos?|dataset_dict|state)\.json",  # which Hugging Face's datasets writes
    re.IGNORECASE,
)


def locate(root_dir: str, name: str) -> Path:
    if root_dir == embedded.CORPUS and name in embedded.SOURCES:
        root_dir = str(embedded.corpus())
    elif root_dir == embedded.CORPUS and name in embedded_sums.SOURCES:
        root_dir = str(embedded.built("sums", embedded_sums.write))
    elif root_dir in (embedded.CORPUS, hub_sets.ROOT):
        root_dir = "."  # so that any experiment takes a user's file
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
    names = [EXTENSION.sub(r".val\g<0>", path.name)]
    if path.name.lower().startswith("train."):
        names += [word + path.name[len("train") :] for word in hub_sets.HELD_OUT]
    held_out = (path.with_name(each) for each in names if each != path.name)
    return [path], [file for file in held_out if file.is_file()][:1]


def _in_folder(name: str, folder: Path) -> tuple[list[Path], list[Path]]:
    training, validation = choose_files(
        str(folder), [str(each.relative_to(folder)) for each in _walk(folder)]
    )
    if not training:
        raise UserError(
            f"The source {name} is empty: {folder} has no file to train on. Add JSON, CSV, "
            "Parquet, Arrow, text or Megatron files, or take the source out of data.sources."
        )
    return [folder / file for file in training], [folder / file for file in validation]


def choose_files(folder: str, names: Iterable[str]) -> tuple[list[str], list[str]]:
    """Of the paths within a folder, those for training and those for validation."""
    base = {
        name: name.rpartition("/")[2].lower() for name in sorted(names) if not _HIDDEN.search(name)
    }
    known = [
        name
        for name in base
        if format_of(name)
        and not _NOT_DATA.fullmatch(base[name])
        and not _is_packed_twin(name, base)
    ]
    # Text beside records is a note on them, and records beside tokens are their origin.
    rank = {name: {"megatron": 2, "text": 0}.get(str(format_of(name)), 1) for name in known}
    best = max(rank.values(), default=0)
    validation = [name for name in known if rank[name] == best and ".val." in base[name]]
    others = [name for name in known if rank[name] == best and ".val." not in base[name]]
    training = [name for name in others if ".chunk." in base[name]] or others
    if named := set(_of_split(training, "train")):  # as data sets are published
        held_out = (_of_split(training, word) for word in hub_sets.HELD_OUT)
        validation = validation or next(filter(None, held_out), [])
        training = [name for name in training if name in named or not _SPLIT.search(name)]
    read = {*training, *validation}
    read |= {name.removesuffix("idx") + "bin" for name in read}
    for what, files in (
        ("are not read", [name for name in base if name not in read]),
        ("look held out, but are trained on", [name for name in training if _SPLIT.search(name)]),
    ):
        if files and training:
            listing = ", ".join(files[:5]) + (", ..." if len(files) > 5 else "")
            logger.warning("In %s, %d file(s) %s: %s", folder, len(files), what, listing)
    return training, validation


def _of_split(names: Iterable[str], word: str) -> list[str]:
    return [name for name in names if re.search(rf"(^|/){word}[-./]", name, re.IGNORECASE)]


def _is_packed_twin(name: str, others: Container[str]) -> bool:
    plain, _, packing = name.rpartition(".")
    return packing.lower() in ("gz", "zst", "zstd") and plain in others


def _walk(top: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.")

    seen = set()
    for parent, folders, files in os.walk(top, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # through a link
            folders[:], files = [], []
        seen.add(real)
        folders[:] = sorted(folder for folder in folders if not _HIDDEN.match(folder))
        yield from (Path(parent, file) for file in files)


def read_summary(folder: Path) -> dict[str, Any]:
    """Empty for a folder that apps.prepare did not make."""
    summary = read_json(folder / SUMMARY) if (folder / SUMMARY).exists() else {}
    if summary.get("format_version", 1) > SUMMARY_VERSION:
        raise UserError(f"{folder} was prepared by a later release. Upgrade bytelatent.")
    return summary
