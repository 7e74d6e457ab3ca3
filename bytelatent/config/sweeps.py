"""The runs that a --multirun command stands for."""

import hashlib
import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hydra.core.override_parser.types import Glob, IntervalSweep, Override
from omegaconf import DictConfig, OmegaConf

from bytelatent.config.compose import load_run
from bytelatent.config.file_names import restored_text
from bytelatent.config.hydra_block import SweepJob
from bytelatent.config.hydra_session import compose_with_hydra_block, hydra_session
from bytelatent.config.overrides import (
    LAYERS,
    given_values,
    is_for_hydra,
    keeping_text,
    parse,
    rewrite,
)
from bytelatent.config.schema import GROUPS, RunConfig
from bytelatent.core.errors import UserError
from bytelatent.core.nested import leaves

_LONGEST_LABEL = 120
_NAMING_FOLDERS = ("hydra.searchpath=", "primary=")


def load_sweep(arguments: Sequence[str]) -> list[RunConfig]:
    """The configs that --multirun would run. Each one's folder is named for its swept values."""
    return Sweep(arguments).grid()


@dataclass(frozen=True)
class Sweep:
    """A command line, any of whose keys may have several values."""

    typed: Sequence[str]
    _resolver_cache: dict[str, Any] = field(default_factory=lambda: defaultdict(dict))

    @cached_property
    def composed(self) -> DictConfig:
        """With its `hydra` block, from the arguments that all runs share."""
        shared = []
        for argument in self.typed:
            if (override := _as_sweep(argument)) is None:
                shared.append(argument)
            elif override.key_or_group in LAYERS and override.is_discrete_sweep():
                shared.append(self._values_of(argument)[0])
        with hydra_session():
            return compose_with_hydra_block(rewrite(shared))

    @cached_property
    def arguments(self) -> list[str]:
        """With those of `hydra.sweeper.params` that the command line does not replace."""
        params = self.composed.hydra.sweeper.get("params")
        listed: Any = OmegaConf.to_container(params) if params else {}
        given = given_values(self.typed)
        others = {
            key: text for key, text in leaves(listed).items() if key.lstrip("+~") not in given
        }
        return [*(f"{key}={text}" for key, text in others.items()), *self.typed]

    @property
    def swept(self) -> list[str]:
        return [argument for argument in self.arguments if _as_sweep(argument)]

    @property
    def intervals(self) -> list[str]:
        """The arguments whose values only a search can choose."""
        return [
            each for each in self.swept if (sweep := _as_sweep(each)) and sweep.is_interval_sweep()
        ]

    def grid(self) -> list[RunConfig]:
        choices = dict.fromkeys(itertools.product(*map(self._values_of, self.swept)))
        return [self.run(choice, number) for number, choice in enumerate(choices)]

    def example_of_search(self) -> RunConfig:
        """With the start of each interval, and the first of each list."""

        def first_of(argument: str) -> str:
            override = _as_sweep(argument)
            if override and isinstance(interval := override.value(), IntervalSweep):
                return f"{override.get_key_element()}={interval.start}"
            return self._values_of(argument)[0]

        return self.run(list(map(first_of, self.swept)), 0)

    def run(self, choice: Sequence[str], number: int) -> RunConfig:
        """`choice` has an override with one value for each swept key."""
        left = {each.lstrip("+").partition("=")[0]: each for each in choice}
        # Each stays where it was typed, since a later override wins over an earlier one.
        overrides = [
            left.pop(each.lstrip("+").partition("=")[0], None) if each in self.swept else each
            for each in self.arguments
        ]
        label = _label(",".join(sorted(each.lstrip("+") for each in choice)))
        job = SweepJob(label, number, self._resolver_cache)
        return load_run([*filter(None, overrides), *left.values()], job)

    def _values_of(self, argument: str) -> list[str]:
        """The overrides that a swept argument stands for."""
        override, values = _as_sweep(argument), []
        assert override is not None
        if isinstance(pattern := override.value(), Glob):
            values = pattern.filter(self._options_of(override.key_or_group))
        elif override.is_discrete_sweep():
            values = list(override.sweep_string_iterator())
        if not values:
            raise UserError(
                f"{argument} lists no values. Write them as a,b,c or as range(1,4). glob() is for "
                "a group, and interval() for a search with apps.train --multirun."
            )
        return [f"{override.get_key_element()}={value}" for value in values]

    def _options_of(self, group: str) -> list[str]:
        if group not in (*GROUPS, *LAYERS):
            return []
        places = [each for each in self.typed if each.lstrip("+").startswith(_NAMING_FOLDERS)]
        with hydra_session() as app:
            options = app.config_loader.get_group_options(
                group, config_name="config", overrides=rewrite(places)
            )
        return [name for name in options if not name.startswith("_")]


def _as_sweep(argument: str) -> Override | None:
    """None if it has one value."""
    key, _, value = argument.lstrip("+").partition("=")
    is_a_file = key in LAYERS and "," not in value and not value.startswith(("glob(", "choice("))
    if is_a_file or key == "primary" or is_for_hydra(argument):  # Hydra could not parse a path.
        return None
    override = parse(keeping_text(RunConfig, argument))
    return override if override.is_sweep_override() else None


def _label(swept: str) -> str:
    """A folder name that no other values give."""
    swept = restored_text(swept)
    label = re.sub(r"[^\w.,=+-]", "_", swept)[:_LONGEST_LABEL]
    return label if label == swept else f"{label}-{hashlib.sha256(swept.encode()).hexdigest()[:8]}"
