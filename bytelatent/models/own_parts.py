"""Attentions and feed-forwards from researchers' own files.

A config holds only a part's name, so that no checkpoint can make anyone run code.
"""

import os
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bytelatent.core.errors import UserError, did_you_mean
from bytelatent.core.randomness import seeded
from bytelatent.models.config import ModelConfig

Part = TypeVar("Part", bound=nn.Module)
FILES = "BYTELATENT_PARTS"
_REGISTERED: dict[str, type[nn.Module]] = {}


def register_part(name: str) -> Callable[[type[Part]], type[Part]]:
    """Decorates a subclass of `Attention` or `FeedForward`, which a config may then name.

    Jobs that this process launches find it too, unless it was defined in a notebook or a script.
    """
    if not isinstance(name, str):
        raise UserError('register_part takes a name, as in @bl.register_part("mine").')

    def register(part: type[Part]) -> type[Part]:
        _REGISTERED[name] = part
        file = getattr(sys.modules.get(part.__module__), "__file__", None)
        if file and part.__module__ != "__main__":
            os.environ[FILES] = os.pathsep.join(dict.fromkeys([*_files(), os.path.abspath(file)]))
        return part

    return register


def build_part(name: str | None, base: type[Part], config: ModelConfig, argument: int) -> Part:
    """The part of that name, or without one, `base` itself."""
    if name is None:
        return base(config, argument)
    if not issubclass(part := _find(name), base):
        raise UserError(f"The part {name} is not a subclass of {base.__name__}, as its key needs.")
    module = (construct := partial(part, config, argument))()
    saved = module.state_dict()
    for key, tensor in chain(module.named_parameters(), module.named_buffers()):
        if key not in saved or tensor.ndim not in (1, 2):
            raise UserError(
                f"The part {name}: {key} must have one or two dimensions, and as a buffer be "
                "persistent. Give a single number the shape [1]."
            )
        path, _, own_name = key.rpartition(".")
        initial = vars(module.get_submodule(path)).setdefault("initial", {})
        initial.setdefault(own_name, _AsConstructed(construct, key))
    return module


@dataclass(frozen=True)
class _AsConstructed:
    """Models are built without storage, so the values that torch's modules give themselves are
    found by building the part once more."""

    construct: Callable[[], Any]
    key: str

    def rows(self, seed: int, shape: torch.Size, start: int, stop: int) -> Tensor:
        with torch.device("cpu") as cpu, seeded(seed, cpu):
            return self.construct().state_dict()[self.key][start:stop]


def _files() -> list[str]:
    return list(filter(None, os.environ.get(FILES, "").split(os.pathsep)))


def _find(name: str) -> type[nn.Module]:
    for file in _files():
        if name not in _REGISTERED:
            _run(file)
    if name not in _REGISTERED:
        raise UserError(
            f"No part is registered as {name}.{did_you_mean(name, _REGISTERED)} Import the file "
            f"that defines it, or name that file in the variable {FILES}."
        )
    return _REGISTERED[name]


@cache
def _run(file: str) -> None:
    try:
        runpy.run_path(str(Path(file).expanduser()))
    except Exception as error:  # the user's own code
        raise UserError(f"{FILES}: cannot run {file}: {error!r}") from error
