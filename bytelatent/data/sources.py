"""Finds a source's files, and numbers its documents across them."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from bytelatent.core.errors import UserError, did_you_mean
from bytelatent.core.host import usable_cores
from bytelatent.data import embedded
from bytelatent.data.config import DataConfig
from bytelatent.data.jsonl import JsonlFile

logger = logging.getLogger(__name__)

_VALIDATION_SUFFIX = ".val.jsonl"
_BYTES_WORTH_A_PROCESS = 2**28


@dataclass(frozen=True)
class SourceFiles:
    training: list[Path]
    validation: list[Path]


class Documents:
    """The texts of several files, by number."""

    def __init__(self, files: Sequence[JsonlFile]) -> None:
        self._files = files
        self._firsts = [0, *accumulate(map(len, files))]

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, number: int) -> str:
        file = bisect_right(self._firsts, number) - 1
        return self._files[file][number - self._firsts[file]]


def find_sources(config: DataConfig) -> dict[str, SourceFiles]:
    """Looks at names only, and reports everything that is missing at once."""
    found, problems = {}, []
    for name in config.shares:
        try:
            found[name] = find_source(config.root_dir, name)
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("\n".join(problems))
    return found


def _locate(root_dir: str, name: str) -> Path:
    if root_dir == embedded.CORPUS:
        # Other names are found from the current folder, so any experiment takes a user's file.
        root_dir = str(embedded.corpus()) if name in embedded.SOURCES else "."
    return (Path(root_dir).expanduser() / Path(name).expanduser()).absolute()


def find_source(root_dir: str, name: str) -> SourceFiles:
    path = _locate(root_dir, name)
    if path.is_file():
        held_out = path.with_name(path.stem + _VALIDATION_SUFFIX)
        return SourceFiles([path], [held_out] if held_out.is_file() else [])
    if not path.is_dir():
        siblings = [*(sibling.name for sibling in path.parent.glob("*")), *embedded.SOURCES]
        siblings = [sibling for sibling in siblings if sibling != path.name]
        raise UserError(
            f"The source {name} is missing: there is no {path}.{did_you_mean(path.name, siblings)} "
            f"It should be a JSONL file, or a folder of files such as {path.name}.chunk.00.jsonl. "
            "Put it there, or set data.root_dir or data.sources."
        )
    files = sorted(
        file
        for file in path.glob("*")
        if file.suffix.lower() == ".jsonl" and not file.name.startswith(".") and file.is_file()
    )
    validation = [file for file in files if file.name.lower().endswith(_VALIDATION_SUFFIX)]
    others = sorted(set(files) - set(validation))
    training = [file for file in others if ".chunk." in file.name.lower()] or others
    if not training:
        raise UserError(
            f"The source {name} is empty: {path} has no .jsonl file to train on. "
            "Add one, or take the source out of data.sources."
        )
    if unread := sorted(file.name for file in set(others) - set(training)):
        logger.warning("%s has chunk files, so these are not read: %s", path, ", ".join(unread))
    return SourceFiles(training, validation)


def open_documents(name: str, paths: Sequence[Path], rank: int = 0, ranks: int = 1) -> Documents:
    """Indexes the files that need it. Ranks start at different files, and so share the work."""
    files = [JsonlFile(path) for path in paths]
    first = rank * len(files) // ranks
    _index([file for file in files[first:] + files[:first] if not file.is_indexed])
    documents = Documents(files)
    if not len(documents):
        raise UserError(
            f"The source {name} is empty: there is no text in {', '.join(map(str, paths[:3]))}. "
            'Give each line a document, as in {"text": "..."}, or take the file away.'
        )
    return documents


def _index(files: list[JsonlFile]) -> None:
    size = sum(file.size for file in files)
    processes = min(usable_cores(), len(files), size // _BYTES_WORTH_A_PROCESS)
    if processes:
        logger.info("Indexing %d file(s), %.1f GB. This happens once.", len(files), size / 1e9)
    if processes > 1:
        from joblib import Parallel, delayed

        skipped = Parallel(processes)(delayed(file.build_index)() for file in files)
    else:
        skipped = [file.build_index() for file in files]
    for file, count in zip(files, skipped, strict=True):
        if count:
            logger.warning("%s: skipping %d record(s) whose text is empty.", file.path, count)
