"""Works out the commands of a shell script without running any of them.

What only running could tell stays in the text, between ⟦ and ⟧.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from bytelatent.convert.shell_values import calculate, decide
from bytelatent.convert.shell_words import commands_in, pieces_of

_BREAK = "\0"  # between the words that one word expands to
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[.*?\])?(\+?)=(.*)", re.DOTALL)
_PARAMETER = re.compile(r"(\w+|[@*])(?:\[([@*]|\d+)\])?(?:(:?[-=+?])(.*))?", re.DOTALL)
_FUNCTION = re.compile(r"function [\w:.-]+( ?\(\))?|[\w:.-]+ ?\(\)")
_DECLARING = ("export", "declare", "local", "readonly")
_CLOSING = ("fi", "done", "esac", "}")


def is_unknown(text: str) -> bool:
    return "⟦" in text


def _unknown(source: str) -> str:
    return "⟦" + "\N{NO-BREAK SPACE}".join(source.split()) + "⟧"  # so that it stays one word


@dataclass
class _Block:
    """In both fields, None means that only running would tell."""

    runs: bool | None
    has_run: bool | None = False
    """Whether an earlier branch of this `if` did."""


class Script:
    def __init__(self, text: str, given: Mapping[str, str]) -> None:
        """`given` variables win over the script's own."""
        self.commands: list[list[str]] = []
        self._given, self._variables = dict(given), dict[str, list[str]]()
        last = max((int(name) for name in given if name.isdecimal()), default=0)
        self._arguments = [given.get(str(n), _unknown(f"${n}")) for n in range(1, last + 1)]
        self._blocks: list[_Block] = []
        self._read(text)

    def _read(self, text: str) -> None:
        outcome: bool | None = True
        is_a_body = False  # of a function, which runs only if it is called
        for after, words in commands_in(text):
            if head := _FUNCTION.match(line := " ".join(words)):
                words = [w for each in commands_in(line[head.end() :]) for w in each.words]
                is_a_body = True
            if not words:
                continue
            due: bool | None = None if is_a_body else True
            if after in ("&&", "||"):
                due = None if outcome is None else outcome == (after == "&&")
            if words[0] in _CLOSING and self._blocks and self._blocks[-1].runs is None:
                outcome = None
            words, is_a_body = self._follow_keywords(words, outcome, due), False
            states = [due, *(block.runs for block in self._blocks)]
            if words and False not in states:
                result = self._take(words, is_sure=None not in states)
                outcome = result if due else None

    def _follow_keywords(
        self, words: list[str], outcome: bool | None, due: bool | None
    ) -> list[str]:
        """Returns the command that follows them. `outcome` is that of the one before."""
        first, block = words[0], self._blocks[-1] if self._blocks else _Block(True)
        if first in ("for", "while", "until", "case"):
            self._blocks.append(_Block(None))
            if first == "for" and len(words) > 1:
                self._variables[words[1]] = [_unknown(f"${words[1]}")]
            return []
        if first in _CLOSING:
            del self._blocks[-1:]
        elif first in ("if", "{"):
            self._blocks.append(_Block(due, has_run=None if due is None else not due))
        elif first in ("elif", "else"):
            block.runs = None if block.has_run is None else not block.has_run
        elif first == "then" and block.runs is not False:
            block.runs = outcome and block.runs
            block.has_run = outcome if block.has_run is False else outcome or None
        elif first not in ("then", "do") and not re.fullmatch(r"[^(]*\)", first):
            return words
        return self._follow_keywords(words[1:], outcome, due) if words[1:] else []

    def _take(self, words: list[str], is_sure: bool) -> bool | None:
        """Returns whether the command would succeed."""
        if words[0].startswith("[["):
            return self._test([w for each in commands_in(words[0][2:-2]) for w in each.words])
        if words[0] in ("[", "test"):
            return self._test([word for word in words[1:] if word != "]"])
        if words[0] in _DECLARING:
            words = [word for word in words if _ASSIGNMENT.fullmatch(word)]
        assignments = [_ASSIGNMENT.fullmatch(word) for word in words]
        if all(assignments):
            for assignment in filter(None, assignments):
                self._assign(assignment, is_sure)
            return True
        expanded = self._fields(words[assignments.index(None) :])
        if expanded[:1] == ["eval"]:
            self._read(" ".join(expanded[1:]))
        elif expanded[:1] in (["bash"], ["sh"]) and "-c" in expanded[:-1]:
            self._read(expanded[expanded.index("-c") + 1])
        elif expanded[:1] in (["let"], ["read"], ["unset"]) or words[0].startswith("(("):
            for name in re.findall(r"[A-Za-z_]\w*", " ".join(words)):
                self._variables[name] = [_unknown(f"${name}")]
        elif expanded[:1] == ["shift"]:
            self._shift("".join(expanded[1:]) or "1", is_sure)
        elif expanded[:2] == ["set", "--"]:
            self._arguments = expanded[2:] if is_sure else [_unknown("$@")]
        elif expanded and expanded[0] not in ("echo", "printf"):
            self.commands.append(expanded)
        return None

    def _shift(self, count: str, is_sure: bool) -> None:
        if is_sure and count.isdecimal():
            self._arguments = self._arguments[int(count) :]
            self._given = {k: value for k, value in self._given.items() if not k.isdecimal()}
            self._given |= {str(n): value for n, value in enumerate(self._arguments, 1)}
        elif self._arguments:
            self._arguments = [_unknown("$@, shifted under a condition or in a loop")]

    def _test(self, words: list[str]) -> bool | None:
        values = [self._expand(word, splits=False) for word in words]
        return None if any(map(is_unknown, values)) else decide(values)

    def _assign(self, assignment: re.Match[str], is_sure: bool) -> None:
        name, index, adds, text = assignment.groups()
        old = self._variables.get(name, []) if adds else []
        if not is_sure or index:
            new = [_unknown(f"${name}, set under a condition or in a loop")]
        elif text.startswith("("):
            new = old + self._fields([w for each in commands_in(text[1:-1]) for w in each.words])
        else:
            new = ["".join(old) + self._expand(text, splits=False).replace(_BREAK, " ")]
        self._variables[name] = new

    def _fields(self, words: list[str]) -> list[str]:
        return [field for word in words for field in self._expand(word).split(_BREAK) if field]

    def _expand(self, word: str, splits: bool = True, is_quoted: bool = False) -> str:
        text = ""
        for piece in pieces_of(word, is_quoted):
            if len(piece) == 1:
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
        return text

    def _substitute(self, piece: str) -> str:
        if piece.startswith("$(("):
            expression = self._expand(piece[3:-2], splits=False)
            number = calculate(expression, lambda name: self._substitute(f"${name}"))
            return _unknown(piece) if number is None else str(number)
        found = _PARAMETER.fullmatch(piece[2:-1] if piece.startswith("${") else piece[1:])
        if found is None:
            return _unknown(piece)
        name, index, sign, other = found.groups("")
        values = [self._given[name]] if name in self._given else self._variables.get(name)
        if name in ("@", "*"):
            values, index = self._arguments, name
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
                self._variables[name] = [value]
            return value
        return _unknown(f"${name}") if values is None else value
