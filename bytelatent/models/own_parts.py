"""Builds registered parts, and fits the ordinary torch modules in them into the decoder.

A decoder is built without storage and filled afterwards, each rank with its own shard. So every
tensor needs a rule for its initial values, and every parameter a role.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from bytelatent.core.built_ins import PARTS
from bytelatent.core.errors import UserError
from bytelatent.core.randomness import seeded
from bytelatent.core.registry import check_options
from bytelatent.core.roles import Role
from bytelatent.models.config import ModelConfig
from bytelatent.models.mixers.mixer import Mixer


def build_part(
    name: str, key: str, bases: tuple[type[nn.Module], ...], config: ModelConfig, argument: int
) -> Any:
    """`key` is where the config names the part, which must be a subclass of one of `bases`."""
    part = PARTS.find(name, key)
    if not (isinstance(part, type) and issubclass(part, bases)):
        expected = " or ".join(base.__name__ for base in bases)
        raise UserError(f"The part {name} is not a subclass of {expected}, as {key} needs.")
    options = config.part_options.get(name, {})
    check_options(part, f"model.part_options.{name}", config, argument, **options)
    construct = partial(part, config, argument, **options)
    module = construct()
    _check_tensors(name, module)
    _adopt(module, construct)
    return module


def _check_tensors(name: str, part: nn.Module) -> None:
    for key, parameter in part.named_parameters():
        if parameter.ndim == 0:
            raise UserError(
                f"The part {name}: {key} must have a dimension along which to shard it. "
                "Give a single number the shape [1]."
            )
    # The first release accepted what follows in its two kinds of parts.
    if not isinstance(part, Mixer):
        return
    owned = [each for module in part.modules() for each in module.parameters(recurse=False)]
    if len(set(owned)) < len(owned):
        raise UserError(
            f"The part {name}: two of its modules share a parameter, which sharding would part. "
            "Keep it in one, and use that in both places."
        )
    for module in part.modules():
        for key in ("initial", "roles"):
            if not isinstance(getattr(module, key, {}), dict):
                raise UserError(f"The part {name}: the decoder uses the name {key}. Rename yours.")
        for key, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise UserError(
                    f"The part {name}: the tensor {key} would get neither values nor a device. "
                    "Make it an nn.Parameter, or use register_buffer."
                )


def _adopt(part: nn.Module, construct: Callable[[], nn.Module]) -> None:
    is_mixer = isinstance(part, Mixer)
    for path, module in part.named_modules():
        # Only a checkpoint fills a loaded model's buffers, so it must have them all.
        module._non_persistent_buffers_set.clear()
        initial = vars(module).setdefault("initial", {})
        own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
        for name, _ in own:
            key = f"{path}.{name}".removeprefix(".")
            initial.setdefault(name, _AsConstructed(construct, key, shares_seed=is_mixer))
        roles = vars(module).setdefault("roles", {})
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim > 1:
                roles.setdefault(name, _role_in(module, path, parameter, is_mixer))


def _role_in(module: nn.Module, path: str, matrix: Tensor, is_mixer: bool) -> Role:
    """For torch's modules, which state none."""
    if not is_mixer:  # These learn as they did in the first release.
        return Role("embedding" if path.endswith("embedding") else "readout")
    if isinstance(module, nn.Embedding):
        return Role("embedding")
    if isinstance(module, nn.Linear):
        return Role("hidden")
    return Role("readout" if matrix.ndim == 2 else "other")


@dataclass(frozen=True)
class _AsConstructed:
    """The values that a part gives itself, found by building it once more with storage."""

    construct: Callable[[], nn.Module]
    key: str
    shares_seed: bool
    """All tensors of the part come from one construction, so one may be derived from another."""

    def seed_name(self, name: str) -> str:
        return name.removesuffix(self.key) if self.shares_seed else name

    def rows(self, seed: int, shape: torch.Size, start: int, stop: int) -> Tensor:
        tensor = _constructed(self.construct, seed)[self.key]
        return tensor[start:stop] if tensor.ndim else tensor


@lru_cache(maxsize=1)
def _constructed(construct: Callable[[], nn.Module], seed: int) -> dict[str, Tensor]:
    with torch.device("cpu") as cpu, seeded(seed, cpu):
        part = construct()
    tensors = chain(
        part.named_parameters(remove_duplicate=False), part.named_buffers(remove_duplicate=False)
    )
    return {key: tensor.detach() for key, tensor in tensors}
