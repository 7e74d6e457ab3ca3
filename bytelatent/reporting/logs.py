"""Where the library's log lines go during a run."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console
from rich.text import Text

from bytelatent.core.errors import explaining_file_errors
from bytelatent.system.silence import note_output

_LIBRARY = logging.getLogger("bytelatent")


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console, level: int) -> None:
        super().__init__(level)
        self._console = console
        self._warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        has_bar = self._console.is_terminal or self._console.is_jupyter
        if has_bar and getattr(record, "is_progress", False):
            return
        line = Text(record.getMessage())
        if record.levelno >= logging.WARNING:
            if line.plain in self._warnings:  # a run is checked before its launch, and again after
                return
            self._warnings.add(line.plain)
            line = Text.assemble((f"{record.levelname.lower()}: ", "bold yellow"), line)
        self._console.print(line, soft_wrap=True)
        note_output()


class _FileHandler(logging.FileHandler):
    """A disk without room for the log has none for results, so the first failure ends the run."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(error := sys.exception(), OSError):
            super().handleError(record)
            return
        self.addFilter(lambda record: False)
        error.filename = self.baseFilename
        with explaining_file_errors():
            raise error

    def close(self) -> None:
        with suppress(OSError):  # It tries the line that has failed once more.
            super().close()


class _Keeper(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)


@contextmanager
def logging_to_console(console: Console, is_main: bool = True) -> Iterator[None]:
    """Other ranks would only repeat what the main one says."""
    if any(isinstance(handler, _ConsoleHandler) for handler in _LIBRARY.handlers):
        yield
        return
    level, propagate = _LIBRARY.level, _LIBRARY.propagate
    _LIBRARY.setLevel(logging.INFO)
    _LIBRARY.propagate = False
    try:
        with _attached(_ConsoleHandler(console, logging.INFO if is_main else logging.ERROR)):
            yield
    finally:
        _LIBRARY.setLevel(level)
        _LIBRARY.propagate = propagate


@contextmanager
def keeping_records() -> Iterator[list[logging.LogRecord]]:
    """For what is logged before there is a file."""
    with _attached(keeper := _Keeper()):
        yield keeper.records


@contextmanager
def logging_to_file(path: Path, earlier: list[logging.LogRecord]) -> Iterator[None]:
    """Empties `earlier` into the file first."""
    handler = _FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%F %T"))
    handler.addFilter(lambda record: not getattr(record, "is_in_the_file", False))
    with _attached(handler):
        while earlier:
            handler.handle(earlier.pop(0))
        yield


@contextmanager
def _attached(handler: logging.Handler) -> Iterator[None]:
    _LIBRARY.addHandler(handler)
    try:
        yield
    finally:
        _LIBRARY.removeHandler(handler)
        handler.close()
