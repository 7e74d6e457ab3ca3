"""The files that a script reads, and those that it would write. Nothing is written to disk."""

import posixpath
import re
from contextlib import suppress
from pathlib import Path

_LARGEST_FILE = 1_000_000
# Only plain text may be replaced, since sed's patterns are not Python's.
_REPLACEMENT = re.compile(r"s([/|#])([\w -]+)\1((?:⟦[^⟧]*⟧|(?!\1)[^&\\⟦])*)\1(g?)")


class Files:
    def __init__(self, folder: Path | None) -> None:
        """`folder` is the script's. A command line has none."""
        self.folder = folder
        self._written: dict[str, str | None] = {}

    def find(self, name: str) -> Path | None:
        """A script is started from its own folder or from one above, such as a checkout's root."""
        folders = [self.folder, *self.folder.parents] if self.folder else []
        for path in (folder / name for folder in [*folders, Path()]):
            with suppress(OSError, ValueError):
                if path.is_file() and path.stat().st_size <= _LARGEST_FILE:
                    return path
        return None

    def find_script(self, name: str) -> Path | None:
        """Not one of the machine's own, such as a toolkit's setup, which is no part of a recipe."""
        if self.folder and (not Path(name).is_absolute() or Path(name).is_relative_to(self.folder)):
            return self.find(name)
        return None

    def read(self, name: str) -> str | None:
        """None if there is no such file, or if only running would tell its text."""
        if (key := posixpath.normpath(name)) in self._written:
            return self._written[key]
        with suppress(OSError):
            if path := self.find(name):
                return path.read_text(encoding="utf-8-sig", errors="replace")
        return None

    def write(self, name: str, text: str | None, appends: bool) -> None:
        if appends:
            earlier = self._written.get(posixpath.normpath(name))
            text = None if earlier is None or text is None else earlier + text
        self._written[posixpath.normpath(name)] = text

    def output_of(self, command: list[str], received: str | None) -> str | None:
        """What a command prints, for those with which scripts fill in templates."""
        match command:
            case ["echo", *words]:
                return " ".join(words) + "\n"
            case ["cat"]:
                return received
            case ["cat", name]:
                return self.read(name)
            case ["sed", *arguments] if arguments:
                return self._edited(arguments, received)
        return None

    def _edited(self, arguments: list[str], text: str | None) -> str | None:
        edits = [_REPLACEMENT.fullmatch(each) for each in arguments if each != "-e"]
        if len(edits) > 1 and edits[-1] is None:
            edits, text = edits[:-1], self.read(arguments[-1])
        for edit in edits:
            if edit is None or text is None:
                return None
            _, old, new, everywhere = edit.groups()
            lines = text.splitlines(keepends=True)
            text = "".join(line.replace(old, new, -1 if everywhere else 1) for line in lines)
        return text if text is None or len(text) <= _LARGEST_FILE else None
