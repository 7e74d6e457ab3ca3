"""Generated text in a terminal."""

import sys
from collections.abc import Callable, Iterable
from itertools import chain

from rich.console import Console
from rich.live import Live
from rich.text import Text

from bytelatent.generation.continuation import DraftText
from bytelatent.system.display import printable
from bytelatent.system.ranks import is_main_process


def show_stream(
    stream: Callable[..., Iterable[str]], opening: str = "", drafts: Console | None = None
) -> str:
    """Prints the text as it comes, and returns it. `drafts` first shows each canvas converge."""
    pieces = _converging(stream, opening, drafts) if drafts else stream()
    shown = []
    for piece in chain([opening], pieces, ["\n"]):
        if is_main_process():
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
        shown.append(piece)
    return "".join(shown[1:-1])


def _converging(stream: Callable[..., Iterable[str]], opening: str, console: Console) -> list[str]:
    pieces: list[str] = []
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)

    def draw(draft: DraftText) -> None:
        text = Text(printable(opening + "".join(pieces)))
        for run, is_accepted in draft:
            text.append(printable(run), "green" if is_accepted else "dim red")
        if is_main_process():
            live.update(text, refresh=True)

    with live:
        for piece in stream(on_draft=draw):
            pieces.append(piece)  # one by one, since `draw` reads them
    return pieces
