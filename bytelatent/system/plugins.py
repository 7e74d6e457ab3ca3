"""Runs the Python files that a caller names in `plugins`, which register what is in them."""

import hashlib
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from pydantic import BaseModel

from bytelatent.core.built_ins import PARTS
from bytelatent.core.errors import UserError
from bytelatent.core.registry import Registration, recording_registrations
from bytelatent.system.files import write_file

Result = TypeVar("Result")

_MODULE_PREFIX = "bytelatent_plugin_"
# A file's hash -> what it registered. A sweep's runs, and a run's copy, so share their classes.
_already_run: dict[str, list[Registration]] = {}


class PluginRecord(BaseModel):
    """What a checkpoint knows of a plugin. It is never enough to run it."""

    name: str
    sha256: str
    parts: list[str] = []
    """The parts of a model that it registers."""

    def __str__(self) -> str:
        return f"{self.name} ({self.sha256[:12]})"

    def copy_in(self, run_folder: Path) -> Path:
        """Each version has a folder of its own, so that no copy is ever overwritten."""
        return run_folder / "plugins" / self.sha256[:12] / Path(self.name).name


@dataclass(frozen=True)
class Plugin:
    record: PluginRecord
    source: bytes

    def keep_in(self, run_folder: Path) -> Path:
        copy = self.record.copy_in(run_folder)
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_file(copy, self.source)
        elif copy.read_bytes() != self.source:
            raise UserError(
                f"{copy} is the run's record of {self.record}, and has been edited. "
                "Move it out of the run folder, and name it there in plugins."
            )
        return copy


def load_plugins(files: Sequence[str | Path]) -> list[Plugin]:
    """Runs each file unless this process has already, and puts what it registers into effect."""
    plugins = {}
    owners: dict[tuple[str, str], Path] = {}
    for file in files:
        path = Path(file).expanduser()
        source = _read(path)
        sha256 = hashlib.sha256(source).hexdigest()
        if sha256 in plugins:
            continue
        if sha256 not in _already_run:
            _already_run[sha256] = _run(path, source, sha256)
        for registry, name, entry in _already_run[sha256]:
            if (owner := owners.setdefault((registry.kind, name), path)) != path:
                raise UserError(
                    f"{owner} and {path} both register the {registry.kind} {name}. Rename one."
                )
            registry.own[name] = entry
        parts = [each.name for each in _already_run[sha256] if each.registry is PARTS]
        plugins[sha256] = Plugin(PluginRecord(name=path.name, sha256=sha256, parts=parts), source)
    return list(plugins.values())


def with_plugins(files: Sequence[Path], job: Callable[..., Result], *arguments: object) -> Result:
    """For a job that runs in another process."""
    load_plugins(files)
    return job(*arguments)


def hash_of_plugin_with(entry: Callable[..., object]) -> str | None:
    """Of the plugin that defines this class, if a plugin does."""
    module = entry.__module__
    return module.removeprefix(_MODULE_PREFIX) if module.startswith(_MODULE_PREFIX) else None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(
            f"Cannot read the plugin {path.absolute()}: {error.strerror}. "
            "plugins takes the paths of Python files."
        ) from None


def _run(path: Path, source: bytes, sha256: str) -> list[Registration]:
    """The bytes that were hashed are run, since the file may have changed meanwhile."""
    module = ModuleType(f"{_MODULE_PREFIX}{sha256}")
    module.__file__ = str(path.absolute())
    # Dataclasses and torch.compile look a class's module up by its name.
    sys.modules[module.__name__] = module
    try:
        with recording_registrations() as registrations:
            exec(compile(source, module.__file__, "exec"), vars(module))
    except Exception as error:  # A user's own code can raise anything.
        del sys.modules[module.__name__]
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == module.__file__]
        place = f", line {lines[-1]}" if lines else ""
        raise UserError(f"The plugin {path}{place}: {type(error).__name__}: {error}") from error
    return registrations
