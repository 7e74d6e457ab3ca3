"""The ledger of one conversion: our values so far, and what became of each key of theirs."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bytelatent.config.keys import all_keys, holds_text
from bytelatent.config.schema import RunConfig
from bytelatent.convert.shell_values import is_unknown
from bytelatent.convert.tables import Status, Table
from bytelatent.core.errors import UserError, did_you_mean

Values = dict[str, Any]
LEFT_OPEN = "???"  # OmegaConf's mark


class Finding(NamedTuple):
    status: Status
    text: str
    """The settings that it became, or the reason."""


class Attachment(NamedTuple):
    """A file that is written beside the experiment."""

    ending: str
    """Follows the experiment's name."""
    text: str


@dataclass(frozen=True)
class Request:
    """What the user adds to a recipe."""

    overrides: Mapping[str, Any] = field(default_factory=dict)
    """Our dotted key, or a group -> its value."""
    ignore: Collection[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    path: Path | None = None
    """The recipe's file, from which the files that it names are sought."""


class Translation:
    def __init__(self, kind: str, table: Table, recipe: Values, request: Request) -> None:
        self.kind, self.table, self.overrides = kind, table, request.overrides
        self.ours: Values = {}
        self.presets: dict[str, str] = {}
        self.notes: list[str] = []
        self.attachments: dict[str, Attachment] = {}
        """Our key -> the file that it is to name."""
        self.implied: list[str] = []
        """Our keys that follow from their defaults."""
        self.lacking: list[str] = []
        """The families and methods that the recipe needs, and that we do not have."""
        self.theirs: Values = {}
        self._recipe, self._findings = recipe, dict[str, Finding]()
        self._around: dict[str, Finding] = {}
        self.known = set(recipe)
        """The keys that ignore= may name."""
        ignored = {name.lstrip("-") for name in request.ignore}
        for key, value in recipe.items():
            if key in ignored:
                self.skip("Left out by ignore=.", key)
            elif value in (None, {}):
                self.skip("It is unset.", key)
            elif value == LEFT_OPEN or is_unknown(str(value)):
                self._leave_open(key, value)
            else:
                self.theirs[key] = value
        for key in [key for key in self.theirs if key in table.copied]:
            self.copy(table.copied[key], key)

    def _leave_open(self, key: str, value: Any) -> None:
        rule = self.table.rule_of(key)
        if rule is None or rule.status is Status.IDLE:  # the table says the rest
            return
        cause = "The recipe leaves it open"
        if value != LEFT_OPEN:
            cause = f"Only running the script would tell {value}. Give variables={{NAME:value}}"
        is_a_section = any(ours.startswith(f"{rule.text}.") for ours in all_keys(RunConfig))
        if rule.status is Status.MAPPED and not is_a_section:
            self.need(rule.text, f"{cause}.", key)
        else:
            self.refuse(f"{cause}.", key)

    def __contains__(self, key: str) -> bool:
        return key in self.theirs

    def has_section(self, name: str) -> bool:
        return any(key.startswith(f"{name}.") for key in self.theirs)

    def first(self, *keys: str) -> str:
        """Of several spellings, the one that the recipe uses."""
        return next((key for key in keys if key in self), keys[0])

    def number(self, key: str, default: float = 0) -> Any:
        value = as_number(self.theirs.get(key, default))
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise self._mistake(key, "one number")
        return value

    def count(self, key: str, default: int = 1) -> int:
        if (value := self.number(key, default)) % 1 or value < 1:
            raise self._mistake(key, "a positive whole number")
        return int(value)

    def text(self, key: str, default: str = "") -> str:
        """A path with spaces in it reaches a command line as several words."""
        return " ".join(self.words(key)) or default

    def words(self, key: str) -> list[str]:
        if isinstance(value := self.theirs.get(key, []), bool):
            raise self._mistake(key, "a value")
        return list(map(str, value if isinstance(value, list) else [value]))

    def is_on(self, key: str, default: bool = False) -> bool:
        if (value := str(self.theirs.get(key, default)).lower()) not in ("true", "false"):
            raise self._mistake(key, "no value" if self.table.prefix else "true or false")
        return value == "true"

    def _mistake(self, key: str, expected: str) -> UserError:
        found = "nothing" if self.theirs.get(key) is True else repr(self.theirs.get(key))
        return UserError(f"{self.table.prefix}{key} takes {expected}, and has {found}.")

    def final_value(self, ours: str, default: Any = None) -> Any:
        """Of one of our keys: the user's override, or else what the recipe has given it so far."""
        return self.overrides.get(ours, self.ours.get(ours, default))

    def size(self, ours: str, default: int = 1) -> int:
        """One of our sizes, as the user's overrides leave it."""
        value = self.final_value(ours)
        if value is not None and (type(value) is not int or value < 1):
            raise UserError(f"{ours}={value!r} must be a positive whole number.")
        return value or default

    def put(self, ours: str, value: Any, *keys: str) -> None:
        """`keys` are those that the value came from, be it by their absence."""
        self.ours[ours] = float(f"{value:.12g}") if isinstance(value, float) else value
        present = [key for key in keys if key in self]
        self.credit(ours, *present)
        if not present:
            self.implied.append(ours)

    def attach(self, ours: str, ending: str, text: str, key: str) -> None:
        """For what `key` spells out, and our key takes only as a file."""
        self.attachments[ours] = Attachment(ending, text)
        self.credit(ours, key)

    def credit(self, ours: str, *keys: str) -> None:
        for key in keys:
            status, earlier = self._findings.get(key, (Status.MAPPED, ""))
            if status is Status.MAPPED and key in self._recipe and ours not in earlier.split():
                self._findings[key] = Finding(status, f"{earlier} {ours}".strip())

    def copy(self, ours: str, key: str, default: Any = None) -> None:
        if key not in self:
            if default is not None:
                self.put(ours, default)
        elif holds_text(RunConfig, ours):
            self.put(ours, self.text(key), key)
        else:
            match value := as_number(self.theirs[key]):
                case [int() | float(), str(), *_] if self.table.prefix:  # a stray word after it
                    raise self._mistake(key, "one number")
            self.put(ours, value, key)

    def choose(self, ours: str, key: str, choices: Mapping[str, Any], default: str = "") -> Any:
        """`choices` turns their values into ours. Any other is unsupported."""
        if (value := self.text(key, default)) in choices:
            self.put(ours, choices[value], key)
        elif value:
            self.need(ours, f"There is no {value} here, only {', '.join(choices)}.", key)
        return self.final_value(ours)

    def skip(self, reason: str, *keys: str) -> None:
        self._findings |= {key: Finding(Status.IDLE, reason) for key in keys if key in self._recipe}

    def refuse(self, reason: str, key: str) -> None:
        self._findings[key] = Finding(Status.UNSUPPORTED, reason)

    def is_refused(self, key: str) -> bool:
        return key in self._findings and self._findings[key].status is Status.UNSUPPORTED

    def lack(self, what: str, reason: str, key: str) -> None:
        """Refuses `key` for a family of models or a method that we do not have, named by `what`."""
        self.lacking.append(what)
        self.refuse(reason, key)

    def need(self, ours: str, reason: str, key: str) -> None:
        """Refuses `key`, unless the user says what our key is to be instead."""
        if any(f"{given}.".startswith(f"{ours}.") for given in self.overrides):
            self.skip(f"The override of {ours} takes its place.", key)
        elif key in self or key not in self._findings:
            self.refuse(f"{reason} To go on, give {ours}=...", key)

    def enclose_in(self, outer: "Translation") -> None:
        """Takes over the account of the job or the launcher that runs this recipe."""
        self.ours |= outer.ours
        self.notes += outer.notes
        self.known |= outer.known
        self._around |= outer.findings()

    def findings(self) -> dict[str, Finding]:
        """For each key of the recipe, and each absent one whose default is unsupported."""
        keys = dict.fromkeys([*self._recipe, *self._findings])
        own = {self.table.prefix + key: self._findings.get(key) or self._left(key) for key in keys}
        return own | self._around

    def _left(self, key: str) -> Finding:
        """Of a key that no code took up."""
        if (rule := self.table.rule_of(key)) is None:
            hint = did_you_mean(key, self.table.rules)
            return Finding(Status.UNSUPPORTED, f"It is unknown, so it may matter.{hint}")
        if rule.status is Status.MAPPED:
            return Finding(Status.IDLE, "The rest of this recipe gives it nothing to do.")
        value = as_number(self._recipe[key])
        if str(value).lower() in rule.harmless or value in map(as_number, rule.harmless):
            return Finding(Status.IDLE, "With this value, it asks for what happens here anyway.")
        return Finding(rule.status, rule.text)


def as_number(value: Any) -> Any:
    """Flags are text, and so is 3e-4 to YAML. Anything else comes back as it is."""
    if isinstance(value, list):
        return list(map(as_number, value))
    if isinstance(value, str):
        with suppress(ValueError):
            return int(value)
        with suppress(ValueError):
            return float(value) if math.isfinite(float(value)) else value
    return value
