"""Cuts a shell script into commands and words. shlex would lose which quotes a `$` stood in."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from bytelatent.core.errors import UserError

_GAP = re.compile(r"(?:[ \t]|\\\n)+|#[^\n]*")
_OPERATOR = re.compile(r"&&|\|\||;;|\|&?|[;\n&]")
_REDIRECTION = re.compile(r"(&|\d*)(<<<|<<-?|>>|[<>]&?)[ \t]*")
_TEST = re.compile(r"\[\[\s.*?\s\]\]", re.DOTALL)
_COMMENT = re.compile(r"(?<=\s)#[^\n]*")
_PATTERNS = re.compile(r"(?!esac\b)\(?([^()\n]+)\)")
_VARIABLE = re.compile(r"\$(?:[A-Za-z_]\w*|[\d@*#?$!])")


@dataclass
class Document:
    """A here-document."""

    ending: str
    """The word that ends it. If that is in quotes, the text is not expanded."""
    text: str = ""


@dataclass
class Command:
    after: str
    """The operator before it."""
    words: list[str] = field(default_factory=list)
    """With their quotes, and without redirections."""
    is_patterns: bool = False
    """The words are the patterns that open a branch of a `case`."""
    document: Document | None = None
    output: str | None = None
    """The file that it writes."""
    appends: bool = False


def commands_in(text: str) -> list[Command]:
    at, commands, documents = 0, [Command("\n")], list[Document]()
    while at < len(text):
        command = commands[-1]
        opens_a_branch = command.after == ";;" and not command.words
        if gap := _GAP.match(text, at):
            at = gap.end()
        elif redirection := _REDIRECTION.match(text, at):
            at = _end_of_word(text, redirection.end())
            stream, sign, target = *redirection.groups(), text[redirection.end() : at]
            if sign in ("<<", "<<-"):
                command.document = Document(target)
                documents.append(command.document)
            elif sign in (">", ">>") and stream in ("", "1"):
                command.output, command.appends = target, sign == ">>"
        elif operator := _OPERATOR.match(text, at):
            at = operator.end()
            if command.words or operator[0] == ";;":
                commands.append(Command(operator[0]))
            while operator[0] == "\n" and documents:
                at = _read_document(text, at, documents.pop(0))
        elif opens_a_branch and (patterns := _PATTERNS.match(text, at)):
            command.words = [each.strip() for each in patterns[1].split("|")]
            command.is_patterns, at = True, patterns.end()
            commands.append(Command("\n"))
        else:
            end = test.end() if (test := _TEST.match(text, at)) else _end_of_word(text, at)
            command.words.append(text[at:end])
            at = end
            if command.words[-3::2] == ["case", "in"]:
                commands.append(Command(";;"))
    return [command for command in commands if command.words]


def words_in(text: str) -> list[str]:
    return [word for command in commands_in(text) for word in command.words]


def _read_document(text: str, at: int, document: Document) -> int:
    """Returns where the script goes on."""
    ending = re.escape(document.ending.strip("'\"\\"))
    last_line = re.compile(rf"^[ \t]*{ending}[ \t]*$", re.MULTILINE).search(text, at)
    document.text = text[at : last_line.start() if last_line else len(text)]
    return last_line.end() if last_line else len(text)


def pieces_of(word: str, is_quoted: bool) -> Iterator[str]:
    """Each is a character, an escape, a quotation, a variable, a substitution or an unknown."""
    at = 0
    while at < len(word):
        variable = _VARIABLE.match(word, at)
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
    pairs = {"$(": ")", "${": "}", "`": "`", "⟦": "⟧"}
    if not is_quoted:
        pairs |= {"(": ")", '"': '"', "'": "'"}
    opening = next((each for each in pairs if text.startswith(each, at)), None)
    if opening is None:
        return at + 1
    closing, end = pairs[opening], at + len(opening)
    while end < len(text) and text[end] != closing:
        if opening == "(" and (comment := _COMMENT.match(text, end)):
            end = comment.end()
        else:
            end = end + 1 if opening in "'⟦" else _end_of_piece(text, end, opening == '"')
    if end >= len(text):
        raise UserError(f"Line {text.count(chr(10), 0, at) + 1}: {opening} is never closed.")
    return end + 1
