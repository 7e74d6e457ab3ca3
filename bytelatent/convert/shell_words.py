"""Cuts a shell script into commands and words. shlex would lose which quotes a `$` stood in."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from bytelatent.core.errors import UserError

_GAP = re.compile(r"(?:[ \t]|\\\n)+|#[^\n]*")
_OPERATOR = re.compile(r"&&|\|\||;;|\|&?|[;\n&]")
_REDIRECTION = re.compile(r"(?:&|\d*)(?:<<<|<<-?|>>|[<>]&?)[ \t]*")
_TEST = re.compile(r"\[\[\s.*?\s\]\]", re.DOTALL)
_COMMENT = re.compile(r"(?<=\s)#[^\n]*")


class Command(NamedTuple):
    after: str
    """The operator before it."""
    words: list[str]
    """With their quotes, and without redirections."""


def commands_in(text: str) -> Iterator[Command]:
    at, command, documents = 0, Command("\n", []), list[str]()
    while at < len(text):
        if gap := _GAP.match(text, at):
            at = gap.end()
        elif redirection := _REDIRECTION.match(text, at):
            at = _end_of_word(text, redirection.end())
            if redirection[0].strip().lstrip("0123456789") in ("<<", "<<-"):
                documents.append(text[redirection.end() : at].strip("'\"\\"))
        elif operator := _OPERATOR.match(text, at):
            at = operator.end()
            if command.words:
                yield command
                command = Command(operator[0], [])
            while operator[0] == "\n" and documents:  # a here-document holds no commands
                last_line = re.compile(rf"^\s*{re.escape(documents.pop(0))}\s*$", re.MULTILINE)
                at = found.end() if (found := last_line.search(text, at)) else len(text)
        else:
            end = test.end() if (test := _TEST.match(text, at)) else _end_of_word(text, at)
            command.words.append(text[at:end])
            at = end
    if command.words:
        yield command


def pieces_of(word: str, is_quoted: bool) -> Iterator[str]:
    """Each is a character, an escape, a quotation, a variable or a substitution."""
    at = 0
    while at < len(word):
        variable = re.compile(r"\$(?:[A-Za-z_]\w*|[\d@*#?$!])").match(word, at)
        end = variable.end() if variable else _end_of_piece(word, at, is_quoted)
        yield word[at:end]
        at = end


def _end_of_word(text: str, at: int) -> int:
    while at < len(text) and text[at] not in " \t\n;&|<>":
        at = _end_of_piece(text, at, is_quoted=False)
    return at


def _end_of_piece(text: str, at: int, is_quoted: bool) -> int:
    if text[at] == "\\":
        return at + 2
    pairs = {"$(": ")", "${": "}", "`": "`"} | ({} if is_quoted else {"(": ")", '"': '"', "'": "'"})
    opening = next((each for each in pairs if text.startswith(each, at)), None)
    if opening is None:
        return at + 1
    closing, end = pairs[opening], at + len(opening)
    while end < len(text) and text[end] != closing:
        if opening == "(" and (comment := _COMMENT.match(text, end)):
            end = comment.end()
        else:
            end = end + 1 if opening == "'" else _end_of_piece(text, end, opening == '"')
    if end >= len(text):
        raise UserError(f"Line {text.count(chr(10), 0, at) + 1}: {opening} is never closed.")
    return end + 1
