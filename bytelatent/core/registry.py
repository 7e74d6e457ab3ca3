"""The names under which a config finds optimizers, objectives, callbacks and parts of a model.

A config holds only such names, so that no checkpoint can make anyone run code.
"""

import importlib
import inspect
import os
import runpy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from bytelatent.core.errors import UserError, did_you_mean

Registered = TypeVar("Registered", bound=Callable[..., Any])

# This variable lists the files that have registered something on being imported. The jobs that
# this process launches inherit it, and run those files when they meet a name that they lack.
IMPORTED_FILES = "BYTELATENT_PARTS"


class Registration(NamedTuple):
    registry: "Registry"
    name: str
    entry: Callable[..., Any]


_recording: ContextVar[list[Registration] | None] = ContextVar("recording", default=None)


class Registry:
    """Maps names to classes of one kind."""

    def __init__(self, kind: str, built_in: Mapping[str, str], may_shadow: bool = False) -> None:
        """`built_in` maps the library's own names to the modules that register them, so that a
        config is checked without importing those. With `may_shadow`, a user may take such a name.
        """
        self.kind = kind
        self.own: dict[str, Callable[..., Any]] = {}
        self._modules = built_in
        self._built_in: dict[str, Callable[..., Any]] = {}
        self._may_shadow = may_shadow

    def __contains__(self, name: str) -> bool:
        for file in _imported_files():
            if name not in self.own and name not in self._modules:
                _run_once(file)
        return name in self.own or name in self._modules

    @property
    def built_in_names(self) -> list[str]:
        return list(self._modules)

    def is_built_in(self, name: str) -> bool:
        return name in self._modules

    def register(self, name: str) -> Callable[[Registered], Registered]:
        if not isinstance(name, str):
            decorator = f"register_{self.kind}"
            raise UserError(f'{decorator} takes a name, as in @bl.{decorator}("mine").')

        def decorate(entry: Registered) -> Registered:
            if self._modules.get(name) == entry.__module__:
                self._built_in[name] = entry
            elif name in self._modules and not self._may_shadow:
                raise UserError(f"The {self.kind} {name} is built in. Give yours another name.")
            elif (recorded := _recording.get()) is not None:
                recorded.append(Registration(self, name, entry))
            else:
                self.own[name] = entry
                _pass_on_to_jobs(entry)
            return entry

        return decorate

    def check(self, name: str, key: str) -> None:
        """`key` is where the config has the name."""
        if name in self:
            return
        known = sorted({*self._modules, *self.own})
        choices = f" These are: {', '.join(known)}." if known else ""
        raise UserError(
            f"{key}: no {self.kind} is registered as {name}.{did_you_mean(name, known)}{choices} "
            "For one of your own, add 'plugins=[FILE]', import the file that defines it, or name "
            f"that file in the variable {IMPORTED_FILES}."
        )

    def find(self, name: str, key: str) -> Any:
        self.check(name, key)
        return self.own.get(name) or self.find_built_in(name)

    def among(self, names: Iterable[str]) -> list[Any]:
        """The built-in entries of those of the names that have one."""
        return [self.find_built_in(name) for name in names if self.is_built_in(name)]

    def find_built_in(self, name: str) -> Any:
        importlib.import_module(self._modules[name])
        return self._built_in[name]


@contextmanager
def recording_registrations() -> Iterator[list[Registration]]:
    """Within it, what is registered goes into this list and not yet into effect."""
    recorded: list[Registration] = []
    token = _recording.set(recorded)
    try:
        yield recorded
    finally:
        _recording.reset(token)


def check_options(
    entry: Callable[..., Any], key: str, *arguments: object, **options: object
) -> None:
    """Refuses options that a constructor does not take. `key` is where the config has them."""
    try:
        inspect.signature(entry).bind(*arguments, **options)
    except TypeError as error:
        taken = inspect.signature(entry)
        raise UserError(f"{key} does not fit {entry.__name__}{taken}: {error}.") from None


def _imported_files() -> list[str]:
    return [file for file in os.environ.get(IMPORTED_FILES, "").split(os.pathsep) if file]


def _pass_on_to_jobs(entry: Callable[..., Any]) -> None:
    """A script cannot be passed on, since running it would start its training again."""
    file = getattr(sys.modules.get(entry.__module__), "__file__", None)
    if file and entry.__module__ != "__main__":
        files = dict.fromkeys([*_imported_files(), os.path.abspath(file)])
        os.environ[IMPORTED_FILES] = os.pathsep.join(files)


@cache
def _run_once(file: str) -> None:
    try:
        runpy.run_path(str(Path(file).expanduser()))
    except Exception as error:  # A user's own code can raise anything.
        raise UserError(f"{IMPORTED_FILES}: cannot run {file}: {error!r}") from error
