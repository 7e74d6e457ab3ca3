"""Works out the commands of a shell script without running any of them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from bytelatent.convert.shell_files import Files
from bytelatent.convert.shell_values import (
    both,
    decide,
    either,
    matches,
    negated,
    with_blanks_marked,
)
from bytelatent.convert.shell_variables import ASSIGNMENT, Variables
from bytelatent.convert.shell_words import Command, commands_in, words_in
from bytelatent.core.errors import UserError

_FUNCTION = re.compile(r"function [\w:.-]+( ?\(\))?|[\w:.-]+ ?\(\)")
_DECLARING = ("export", "declare", "local", "readonly")
_CLOSING = ("fi", "done", "esac", "}")
_SHELLS = ("bash", "sh", "/bin/bash", "/bin/sh")
_LONE_VARIABLE = re.compile(r'"?\$\{?(\w+)\}?"?')
_MOST_NESTED_SCRIPTS = 100


@dataclass
class _Block:
    """An `if`, a `case`, a loop or braces. None means that only running would tell."""

    runs: bool | None
    has_run: bool | None = False
    """Whether an earlier branch did."""
    subject: str = ""
    """What a `case` matches."""
    is_while: bool = False


class Script:
    def __init__(self, text: str, given: Mapping[str, str], path: Path | None = None) -> None:
        """`given` variables win over the script's own. Other files are sought from `path`."""
        self.commands: list[list[str]] = []
        self.files = Files(path.absolute().parent if path else None)
        self.slurm_options: list[str] = []
        """From #SBATCH lines, and from calls of sbatch and srun."""
        self.unread: list[str] = []
        """The files that it sources, and that were not found."""
        self.taken_as_unset: list[str] = []
        """The variables that it tests, and that only the environment could set."""
        self._variables, self._blocks = Variables(given), list[_Block]()
        self._printed: str | None = None
        self._scripts_read = 0
        if path:
            self._variables.values |= {
                name: [str(path.absolute())] for name in ("0", "BASH_SOURCE")
            }
        self._read(text)

    def _read(self, text: str) -> None:
        self._scripts_read += 1
        if self._scripts_read > _MOST_NESTED_SCRIPTS:
            raise UserError(f"The script calls more than {_MOST_NESTED_SCRIPTS} others, or itself.")
        self.slurm_options += " ".join(re.findall(r"^#SBATCH(.*)", text, re.MULTILINE)).split()
        outcome: bool | None = True
        is_a_body = False  # of a function, which runs only if it is called
        for command in commands_in(with_blanks_marked(text)):
            words = command.words
            if command.is_patterns:
                self._open_branch(words)
                continue
            if head := _FUNCTION.match(line := " ".join(words)):
                words, is_a_body = words_in(line[head.end() :]), True
            if not words:
                continue
            due: bool | None = None if is_a_body else True
            if command.after in ("&&", "||"):
                due = outcome if command.after == "&&" else negated(outcome)
            if words[0] in _CLOSING and self._blocks and self._blocks[-1].runs is None:
                outcome = None
            words, is_a_body = self._follow_keywords(words, outcome, due), False
            runs = both(due, *(block.runs for block in self._blocks))
            if words and runs is not False:
                result = self._take(words, command, is_sure=bool(runs))
                join = {"&&": both, "||": either}.get(command.after)
                outcome = join(outcome, result) if join else result

    def _follow_keywords(
        self, words: list[str], outcome: bool | None, due: bool | None
    ) -> list[str]:
        """Returns the command that follows them. `outcome` is that of the one before."""
        first, block = words[0], self._blocks[-1] if self._blocks else _Block(True)
        if first in ("for", "until"):
            self._blocks.append(_Block(None))
            if first == "for" and len(words) > 1:
                self._variables.forget(words[1])
            return []
        if first == "case":
            subject = self._variables.text("".join(words[1:2]))
            self._blocks.append(_Block(None, has_run=negated(due), subject=subject))
            return []
        if first in _CLOSING:
            del self._blocks[-1:]
        elif first == "while":
            self._blocks.append(_Block(None, is_while=True))
        elif first == "do":
            if block.is_while and outcome is False:  # as when it parses arguments, and has none
                block.runs = False
        elif first in ("if", "{"):
            self._blocks.append(_Block(due, has_run=negated(due)))
        elif first in ("elif", "else"):
            block.runs = negated(block.has_run)
        elif first == "then":
            if block.runs is not False:
                block.runs = both(outcome, block.runs)
                block.has_run = either(outcome, block.has_run)
        else:
            return words
        return self._follow_keywords(words[1:], outcome, due) if words[1:] else []

    def _open_branch(self, patterns: list[str]) -> None:
        for block in self._blocks[-1:]:
            fits = either(*(matches(block.subject, self._variables.text(p)) for p in patterns))
            block.runs = both(fits, negated(block.has_run))
            block.has_run = either(fits, block.has_run)

    def _take(self, words: list[str], command: Command, is_sure: bool) -> bool | None:
        """Returns whether the command would succeed."""
        if words[0].startswith("[["):
            parts = [[each.after, *each.words] for each in commands_in(words[0][2:-2])]
            return self._test([w for part in parts for w in part if w != "\n"], has_patterns=True)
        if words[0] in ("[", "test"):
            return self._test([word for word in words[1:] if word != "]"], has_patterns=False)
        if words[0] == "export":
            self._variables.exported |= {word.partition("=")[0] for word in words[1:]}
        if words[0] in _DECLARING:
            words = [word for word in words if ASSIGNMENT.fullmatch(word)]
        assignments = [ASSIGNMENT.fullmatch(word) for word in words]
        if all(assignments):
            for assignment in filter(None, assignments):
                self._variables.assign(assignment, is_sure)
            return True
        start = assignments.index(None)
        expanded = self._variables.fields(words[start:])
        if expanded in (["true"], ["false"]):
            return expanded == ["true"]
        received = self._pipe(expanded, command, is_sure)
        if expanded and not self._change_variables(expanded, is_sure):
            self._call(expanded, words[:start], received)
        return None

    def _test(self, words: list[str], has_patterns: bool) -> bool | None:
        values = [self._variables.text(word) for word in words]
        for at, word in enumerate(words):
            name = lone[1] if (lone := _LONE_VARIABLE.fullmatch(word)) else ""
            if not name or self._variables.lookup(name) is not None:
                continue
            # The script asks for an optional setting or argument, as ${NAME:-default} does.
            if name.isdecimal() or words[at - 1] in ("-z", "-n"):
                values[at] = ""
                self.taken_as_unset.append(name)
        return decide(values, has_patterns)

    def _pipe(self, words: list[str], command: Command, is_sure: bool) -> str | None:
        """Keeps track of the text that the command prints. Returns the text that it receives."""
        received = self._printed if command.after == "|" else None
        if document := command.document:
            received = document.text
            if document.ending[:1] not in "'\"\\":
                received = self._variables.text(received, is_quoted=True)
        self._printed = self.files.output_of(words, received) if is_sure else None
        if command.output:
            self.files.write(self._variables.text(command.output), self._printed, command.appends)
        elif words[:2] == ["sed", "-i"]:
            edited = self.files.output_of(["sed", *words[2:]], None) if is_sure else None
            self.files.write(words[-1], edited, appends=False)
        return received

    def _change_variables(self, words: list[str], is_sure: bool) -> bool:
        """Returns whether the command is one that does."""
        variables = self._variables
        if words[0] in ("let", "read", "unset") or words[0].startswith("(("):
            for name in re.findall(r"[A-Za-z_]\w*", " ".join(words)):
                variables.forget(name)
        elif words[0] == "shift":
            count = "".join(words[1:]) or "1"
            if variables.arguments:
                is_known = is_sure and count.isdecimal()
                variables.arguments = variables.arguments[int(count) :] if is_known else None
        elif words[:2] == ["set", "--"]:
            variables.arguments = words[2:] if is_sure else None
        else:
            return False
        return True

    def _call(self, words: list[str], settings: list[str], received: str | None) -> None:
        """Reads on in the script that a command starts, or else records the command."""
        if words[0] in ("echo", "printf"):
            return
        if words[0] in ("sbatch", "srun"):
            self.slurm_options += words[1:]
        shell = next((at for at, word in enumerate(words) if word in _SHELLS), len(words))
        script = next((at for at, word in enumerate(words) if word.endswith((".sh", ".slurm"))), -1)
        starts_a_script = script == 0 or shell < script or (words[0] == "sbatch" and script > 0)
        if words[0] == "eval":
            self._read(" ".join(words[1:]))
        elif words[0] in ("source", ".") and words[1:]:
            if not self._read_file(words[1], self._variables):
                self.unread.append(words[1])
        elif "-c" in words[shell:-1]:
            self._read(words[words.index("-c", shell) + 1])
        elif words[0] == "sbatch" and received is not None:
            self._read(received)
        elif not (starts_a_script and self._start(words[script:], settings)):
            self.commands.append(words)

    def _start(self, words: list[str], settings: list[str]) -> bool:
        """`settings` are the assignments before the command, which only the child sees."""
        child = self._variables.for_child(words[1:])
        for name, _, value in (setting.partition("=") for setting in settings):
            child.values[name] = [self._variables.text(value)]
            child.exported.add(name)
        return self._read_file(words[0], child)

    def _read_file(self, name: str, variables: Variables) -> bool:
        """Returns whether there is such a script."""
        path = self.files.find_script(name)
        if path is None or (text := self.files.read(name)) is None:
            return False
        outer, source = self._variables, self._variables.values.get("BASH_SOURCE", [])
        variables.values["BASH_SOURCE"] = [str(path)]
        variables.values.setdefault("0", [str(path)])
        self._variables = variables
        try:
            self._read(text)
        except UserError as error:
            raise (
                error if str(error).startswith("In ") else UserError(f"In {name}: {error}")
            ) from None
        self._variables = outer
        outer.values["BASH_SOURCE"] = source
        return True
