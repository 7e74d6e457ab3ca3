"""A progress bar, for a terminal or a notebook."""

import html
import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from bytelatent.system.silence import note_output

_SECONDS_BETWEEN_DRAWINGS = 0.5


class Bar:
    """This one shows nothing, as suits a file or a pipe."""

    def show(self, done: int, total: int, text: str) -> None: ...

    def close(self) -> None: ...


def bar_for(console: Console) -> Bar:
    if console.is_jupyter:
        return _NotebookBar()
    return _TerminalBar(console) if console.is_terminal else Bar()


class _TerminalBar(Bar):
    def __init__(self, console: Console) -> None:
        text = TextColumn("{task.description}", markup=False)
        columns = BarColumn(bar_width=None), MofNCompleteColumn(), text
        rate = 1 / _SECONDS_BETWEEN_DRAWINGS
        self._progress = Progress(*columns, console=console, refresh_per_second=rate)
        self._task = self._progress.add_task("")

    def show(self, done: int, total: int, text: str) -> None:
        self._progress.update(self._task, completed=done, total=total, description=text)
        self._progress.start()
        note_output()

    def close(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()


class _NotebookBar(Bar):
    """Plain HTML, which needs no widgets and stays in a saved notebook. Each cell gets its own."""

    def __init__(self) -> None:
        self._cell: int | None = None
        self._handle: Any = None
        self._content: dict[str, str] = {}
        self._next_drawing = 0.0

    def show(self, done: int, total: int, text: str) -> None:
        from IPython.core.getipython import get_ipython
        from IPython.display import display

        label = html.escape(f"{done}/{total}  {text}")
        markup = f'<progress value="{done}" max="{total}"></progress> <code>{label}</code>'
        self._content = {"text/html": markup, "text/plain": f"{done}/{total}  {text}"}
        if (cell := getattr(get_ipython(), "execution_count", 0)) != self._cell:
            self._cell, self._handle = cell, display(self._content, raw=True, display_id=True)
        elif time.monotonic() >= self._next_drawing:
            self.close()

    def close(self) -> None:
        if self._handle:
            self._handle.update(self._content, raw=True)
            self._next_drawing = time.monotonic() + _SECONDS_BETWEEN_DRAWINGS
