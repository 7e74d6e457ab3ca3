"""Where the library's log lines go during a run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.text import Text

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
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%F %T"))
    handler.addFilter(lambda record: not getattr(record, "is_in_the_file", False))
    while earlier:
        handler.handle(earlier.pop(0))
    with _attached(handler):
        yield


@contextmanager
def _attached(handler: logging.Handler) -> Iterator[None]:
    _LIBRARY.addHandler(handler)
    try:
        yield
    finally:
        _LIBRARY.removeHandler(handler)
        handler.close()
