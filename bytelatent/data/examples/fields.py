"""A record's fields, whatever a table has made of them."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from bytelatent.data.chat.messages import parsed
from bytelatent.data.formats.streams import BadRecord

CONVERSATIONS = ("messages", "conversations", "conversation")
# Fields that are never text, so that a string in one of them spells a list or an object.
STRUCTURED = (
    *(*CONVERSATIONS, "endings", "completions", "steps", "labels"),
    *("history", "tools", "functions", "answers", "chat_template_kwargs"),
)
# Prompts in which JSON that spells a list of turns is taken for them, and not as text.
_MAY_BE_TURNS = ("prompt", "input", "dialog")
_SPELLINGS = {
    "system_prompt": "system",
    "preferred_output": "chosen",
    "non_preferred_output": "rejected",
}
# Python's parser takes about 100 times the memory of its text.
_LONGEST_PYTHON_CELL = 4_000_000
_OPENS_AN_OBJECT = re.compile(r"""\s*\[?\s*\{\s*["']""")
_BRACKETED_WORD = re.compile(r"\s*\[\w")
_PYTHON_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_SPEAKER = re.compile(
    r"""["'](?:role|from)["']\s*:\s*["'](?:system|user|assistant|human|gpt)["']"""
)


class TableRow(dict[str, Any]):
    """A record from Parquet or Arrow, where all objects of a column have one set of types."""


class Fields(Mapping[str, Any]):
    """Remembers which have been read, so that a warning can name the others.

    It evens out capitals and empty cells. A list or an object in a cell is read on first use.
    """

    def __init__(self, record: Mapping[str, Any]) -> None:
        self.remarks: list[str] = []
        """What the user should know of how the record was read, worded for "3 examples ..."."""
        self.nulls: set[str] = set()
        """The fields that the record has, but without a value."""
        self.is_a_tables_row = isinstance(record, TableRow)
        self._values: dict[str, Any] = {}
        self._read: set[str] = set()
        self._shadowed: list[str] = []
        spelled_as: dict[str, str] = {}
        for key, value in _unnested(record).items():
            name = str(key).strip().lower()
            name = _SPELLINGS.get(name, name)
            is_blank = isinstance(value, str) and not value.strip()
            if is_null(value) or (is_blank and (name in STRUCTURED or name in self._values)):
                self.nulls.add(name)
                continue
            if self._values.get(name, "") not in ("", value):
                self._shadowed.append(spelled_as[name])
            self._values[name], spelled_as[name] = value, key
        if "answer" not in self and str(self._values.get("answers")).lstrip().startswith("{"):
            texts = self["answers"].get("text")  # SQuAD lists several, which are all right.
            self._values["answer"] = texts[0] if isinstance(texts, list) and texts else ""

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            raise KeyError(name)
        self._read.add(name)
        return self.peek(name)

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def peek(self, name: str) -> Any:
        """A field's value or None, without counting it as read."""
        value = self._values.get(name)
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            value = self._values[name] = self._spelled_by(value, name)
        return value

    def first_of(self, names: tuple[str, ...]) -> str | None:
        """The first that has a value, or else the first that is there."""
        present = [name for name in names if name in self._values]
        filled = [name for name in present if self._values[name] != ""]
        return next(iter(filled or present), None)

    def text(self, name: str) -> str:
        if not isinstance(self[name], str | int | float):
            raise BadRecord(f"its {name} is not text.")
        return str(self[name])

    def has_value(self, name: str) -> bool:
        """0 is a value, and an empty cell is not."""
        return self.peek(name) not in (None, "", [], {})

    def mark(self, name: str, is_read: bool) -> None:
        (self._read.add if is_read else self._read.discard)(name)

    def unread(self) -> list[str]:
        filled = {name for name, value in self._values.items() if value not in ("", [], {})}
        return sorted([*self._shadowed, *(filled - self._read)])

    def _spelled_by(self, text: str, name: str) -> Any:
        if name == "tools" and _BRACKETED_WORD.match(text):  # They are described in prose.
            return text
        if name in STRUCTURED:
            return structure_in(text, name)
        turns = _turns_in(text, name)
        if turns is None:
            return text
        # Python's notation comes from pandas. JSON may also be what the model should learn to say.
        if parsed(text) is text or self._takes_turns(name, turns):
            return turns
        self.remarks.append(f"have a field {name!r} that spells turns as JSON, which stays text")
        return text

    def _takes_turns(self, name: str, turns: Any) -> bool:
        if name == "completion":
            follows_turns = isinstance(self.peek("prompt"), list)
            return follows_turns or self.first_of(CONVERSATIONS) is not None
        return name in ("chosen", "rejected") or (name in _MAY_BE_TURNS and isinstance(turns, list))


def is_null(value: Any) -> bool:
    """NaN is pandas' empty cell."""
    return value is None or (isinstance(value, float) and value != value)


def without_nulls(value: Any) -> Any:
    """Arrow gives each object of a column the keys of all the others, with null for a value."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [without_nulls(inner) for inner in value]
    return value


def structure_in(text: str, name: str) -> Any:
    """The list or object that a cell spells in JSON, or in Python's notation as pandas saves it."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) <= _LONGEST_PYTHON_CELL and not _has_adjacent_strings(text):
        unreadable = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
        with suppress(*unreadable), warnings.catch_warnings(action="ignore"):
            # The way through JSON refuses sets and bytes, and turns tuples into lists.
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
    raise BadRecord(
        f"its {name} looks like a list or an object, but is neither JSON nor a Python literal "
        f"(it begins {text[:40]!r}). Write such cells with json.dumps, or save the table as JSONL."
    )


def _has_adjacent_strings(text: str) -> bool:
    """numpy prints ['a' 'b'], which Python would take for ['ab']."""
    return any(not between.strip() for between in _PYTHON_STRING.split(text)[1:-1])


def _turns_in(text: str, name: str) -> Any:
    """The turn or the list of turns that a text spells, if it does."""
    if not (_OPENS_AN_OBJECT.match(text) and _SPEAKER.search(text)):
        return None
    try:
        value = structure_in(text, name)
    except BadRecord:
        if text.lstrip().startswith("[{'") and text.rstrip().endswith("}]"):
            raise
        return None
    if isinstance(value, list):
        return value if all(_is_turn(each) for each in value) else None
    return value if _is_turn(value) and value.keys() & {"content", "value"} else None


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.keys() & {"role", "from"})


def _unnested(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's preference pairs keep their messages and tools in an object under `input`."""
    inner = record.get("input")
    if isinstance(inner, dict) and "messages" in inner and not inner.keys() & record.keys():
        return {key: value for key, value in record.items() if key != "input"} | inner
    return record
