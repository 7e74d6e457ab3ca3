"""A script's variables and arguments, and the words that they expand to."""

import posixpath
import re
from collections.abc import Mapping

from bytelatent.convert.shell_values import calculate, is_unknown, unknown
from bytelatent.convert.shell_words import commands_in, pieces_of, words_in
from bytelatent.core.errors import UserError

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[.*?\])?(\+?)=(.*)", re.DOTALL)
_PARAMETER = re.compile(r"(\w+|[@*#])(?:\[([@*]|\d+)\])?(?:(:?[-=+?])(.*))?", re.DOTALL)
_BREAK = "\0"  # between the words that one word expands to
_LONGEST_WORD = 1_000_000


class Variables:
    def __init__(self, given: Mapping[str, str]) -> None:
        """`given` variables win over the script's own. Numbered ones are its arguments."""
        self.given = {name: value for name, value in given.items() if not name.isdecimal()}
        last = max((int(name) for name in given if name.isdecimal()), default=0)
        self.arguments: list[str] | None = [
            given.get(str(n), unknown(f"${n}")) for n in range(1, min(last, 999) + 1)
        ]
        """None once only running would tell them."""
        self.values: dict[str, list[str]] = {"PWD": ["."]}
        self.exported: set[str] = set()

    def for_child(self, arguments: list[str]) -> "Variables":
        """Those of a script that this one starts."""
        child = Variables(self.given)
        child.arguments, child.exported = arguments, set(self.exported)
        child.values |= {name: self.values[name] for name in self.exported & self.values.keys()}
        return child

    def lookup(self, name: str) -> list[str] | None:
        """The elements of a variable, of which a plain one has one. None if it is unset."""
        if name not in ("@", "*", "#") and (name == "0" or not name.isdecimal()):
            return [self.given[name]] if name in self.given else self.values.get(name)
        if self.arguments is None:
            return [unknown(f"${name}, shifted under a condition or in a loop")]
        if name.isdecimal():
            return self.arguments[int(name) - 1 :][:1] or None
        return [str(len(self.arguments))] if name == "#" else self.arguments

    def forget(self, name: str) -> None:
        self.values[name] = [unknown(f"${name}, set under a condition or in a loop")]

    def assign(self, assignment: re.Match[str], is_sure: bool) -> None:
        name, index, adds, text = assignment.groups()
        old = self.values.get(name, []) if adds else []
        if not is_sure or index:
            self.forget(name)
        elif text.startswith("("):
            self.values[name] = old + self.fields(words_in(text[1:-1]))
        else:
            self.values[name] = ["".join(old) + self.text(text)]

    def fields(self, words: list[str]) -> list[str]:
        """The words as a command gets them."""
        return [field for word in words for field in self._expand(word).split(_BREAK) if field]

    def text(self, word: str, is_quoted: bool = False) -> str:
        """The word, not split at the spaces in its variables."""
        return self._expand(word, splits=False, is_quoted=is_quoted).replace(_BREAK, " ")

    def _expand(self, word: str, splits: bool = True, is_quoted: bool = False) -> str:
        text = ""
        for piece in pieces_of(word, is_quoted):
            if len(piece) == 1 or piece[0] == "⟦":
                text += piece
            elif piece[0] == "\\":
                is_literal = is_quoted and piece[1] not in '$`"\\\n'
                text += piece if is_literal else piece[1].strip("\n")
            elif piece[0] in "'(":
                text += piece[1:-1] if piece[0] == "'" else f"({self._expand(piece[1:-1], splits)})"
            elif piece[0] == '"':
                text += self._expand(piece[1:-1], splits=False, is_quoted=True)
            else:
                value = self._substitute(piece)
                text += re.sub(r"[ \t\n]+", _BREAK, value) if splits else value
            if len(text) > _LONGEST_WORD:
                raise UserError(f"A word of the script grows beyond {_LONGEST_WORD:,} characters.")
        return text

    def _substitute(self, piece: str) -> str:
        if piece.startswith("$(("):
            number = calculate(self.text(piece[3:-2]), lambda name: self._substitute(f"${name}"))
            return unknown(piece) if number is None else str(number)
        if piece.startswith(("$(", "`")):
            return self._path_printed_by(piece.removeprefix("$")[1:-1]) or unknown(piece)
        found = _PARAMETER.fullmatch(piece[2:-1] if piece.startswith("${") else piece[1:])
        if found is None:
            return unknown(piece)
        name, index, sign, other = found.groups("")
        values, index = self.lookup(name), name if name in ("@", "*") else index
        if index in ("@", "*"):
            value = (_BREAK if index == "@" else " ").join(values or [])
        else:
            value = "".join((values or [])[int(index or 0) :][:1])
        is_set = bool(value) if sign.startswith(":") else values is not None
        if sign.endswith("+") and not is_unknown(value):
            return self._expand(other, splits=False) if is_set else ""
        if sign.endswith(("-", "=")) and not is_set:
            value = self._expand(other, splits=False)
            if sign.endswith("="):
                self.values[name] = [value]
            return value
        return unknown(f"${name}") if values is None else value

    def _path_printed_by(self, text: str) -> str | None:
        """Of the few commands with which a script finds its own folder. None for any other."""
        match [self.fields(command.words) for command in commands_in(text)]:
            case [["pwd"]]:
                return "."
            case [["dirname", *_, path]] if not is_unknown(path):
                return posixpath.dirname(path.rstrip("/")) or "."
            case [["realpath" | "readlink", *_, path]] | [["cd", *_, path], ["pwd", *_]]:
                return path
        return None
