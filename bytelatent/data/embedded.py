"""A corpus and a tokenizer made from the text that ships with Python, built on first use."""

import logging
import platform
import re
import shutil
import sysconfig
import tokenize
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from bytelatent.core.errors import UserError
from bytelatent.core.seeds import derive_seed
from bytelatent.data.bpe import train_bpe
from bytelatent.system.files import Row, cache_dir, read_rows, write_rows

logger = logging.getLogger(__name__)

CORPUS = "embedded://corpus"
SOURCES = ("python_docs", "python_code")
_TOKENIZER = re.compile(r"embedded://bpe-(\d+)")
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings"}
_DOCUMENT_CHARACTERS = 1500


def built(name: str, build: Callable[[Path], None]) -> Path:
    """A cached folder that `build` fills once, however many processes ask for it."""
    folder = cache_dir("embedded", f"v1-python{platform.python_version()}") / name
    if folder.exists():
        return folder
    try:
        with FileLock(folder.with_name(f".{name}.lock")):
            if not folder.exists():
                logger.info("Building the embedded %s in %s", name, folder)
                _build_whole(folder, build)
    except OSError as error:
        raise UserError(
            f"Cannot write the embedded {name} into {folder.parent}: {error.strerror}. "
            "Make room, or set BYTELATENT_CACHE to another folder."
        ) from None
    return folder


def _build_whole(folder: Path, build: Callable[[Path], None]) -> None:
    unfinished = folder.with_name(f".{folder.name}.unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    try:
        unfinished.mkdir()
        build(unfinished)
        unfinished.rename(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def corpus() -> Path:
    """The folder that holds `SOURCES`, in Lingua's layout."""
    return built("corpus", _write_corpus)


def texts(source: str, pattern: str) -> list[str]:
    files = sorted((corpus() / source).glob(pattern))
    return [row["text"] for file in files for row in read_rows(file)]


def tokenizer_path(path: str | None) -> str | None:
    """Turns embedded://bpe-N into the folder of a tiktoken file of N ranks. Keeps other paths."""
    if not (match := _TOKENIZER.fullmatch(path or "")):
        return path

    def train(folder: Path) -> None:
        # Every fourth piece of code is plenty, and leaves prose a share of the vocabulary.
        sample = texts(SOURCES[0], "*.chunk.*") + texts(SOURCES[1], "*.chunk.*")[::4]
        (folder / "tokenizer.model").write_bytes(train_bpe(sample, int(match[1])))

    return str(built(f"bpe-{match[1]}", train))


def _write_corpus(folder: Path) -> None:
    for source, documents in zip(SOURCES, (_documentation(), _standard_library()), strict=True):
        training: list[Row] = []
        held_out: list[Row] = []
        for origin, text in documents:
            is_held_out = derive_seed(0, "held out", origin) % 12 == 0
            (held_out if is_held_out else training).append({"text": text})
        if not training or not held_out:
            raise UserError(
                f"This Python ships too little text for the embedded source {source}. "
                "Install its full standard library, or set data.sources to your own text."
            )
        # Shuffled, so that the first few held-out documents are a fair sample.
        held_out.sort(key=lambda row: derive_seed(0, row["text"]))
        (folder / source).mkdir()
        write_rows(folder / source / f"{source}.chunk.00.jsonl", training)
        write_rows(folder / source / f"{source}.val.jsonl", held_out)


def _documentation() -> Iterator[tuple[str, str]]:
    """Pieces of the help topics, each with the key by which it is held out."""
    from pydoc_data.topics import topics

    # Topics quote each other at length, which would put held-out text into training.
    parts = (part for _, topic in sorted(topics.items()) for part in topic.split("\n\n"))
    for text in _join([part + "\n\n" for part in dict.fromkeys(parts) if part.strip()]):
        yield text, text


def _standard_library() -> Iterator[tuple[str, str]]:
    """Pieces of each module, cut at definitions. A module is held out whole."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = (path for path in root.iterdir() if path.name not in _LEFT_OUT | {"pydoc_data"})
    files = [*root.glob("*.py"), *(file for path in packages for file in path.glob("*.py"))]
    # The build's settings differ from machine to machine.
    for file in sorted(file for file in files if "config" not in str(file.relative_to(root))):
        with tokenize.open(file) as module:
            definitions = re.split(r"(?<=\n\n)(?= {0,4}(?:def|class) )", module.read())
        for text in _join(definitions):
            yield file.relative_to(root).as_posix(), text


def _join(parts: list[str]) -> Iterator[str]:
    text = ""
    for part in parts:
        text += part
        if len(text) >= _DOCUMENT_CHARACTERS:
            yield text
            text = ""
    if text.strip():
        yield text
