"""Figures and text, for people."""

from collections.abc import Sequence
from pathlib import Path

from bytelatent.system.files import Row


def last_lines(log: Path) -> str:
    """For a message that quotes them."""
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    return "\n".join(f"  | {line}" for line in lines[-4:])


def format_figure(value: float | None) -> str:
    """For people. A row holds None where the figure was not finite."""
    return "nan" if value is None else f"{value:.4f}"


def figure_name(row: Row) -> str:
    """Of a row of evals.jsonl."""
    return "/".join(str(row[key]) for key in ("task", "metric", "filter") if key in row)


def printable(text: str) -> str:
    """A model can write anything, the codes that control a terminal included."""
    return "".join(c if c.isprintable() or c.isspace() else "\ufffd" for c in text)


def abridged(names: Sequence[str], most: int = 8) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
