"""The blocks' matmuls in float8, through torchao."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bytelatent.core.errors import UserError
from bytelatent.core.host import import_quietly
from bytelatent.core.precision import to_compute_dtype
from bytelatent.core.shards import local_shard
from bytelatent.models.decoder import Decoder
from bytelatent.models.layers import Linear

_ALIGNMENT = 16
_FIRST_GPU = (8, 9)


def check_float8(device: torch.device) -> None:
    if not import_quietly("torchao"):
        raise UserError("distributed.float8 needs the torchao package. Install it.")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _FIRST_GPU:
        raise UserError("This GPU has no float8 matmul. Set distributed.float8=null.")


def use_float8(model: Decoder, recipe: str, device: torch.device) -> None:
    """Experts, the head, and matrices whose sides are no multiple of 16 stay as they are."""
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

    config = Float8LinearConfig.from_recipe_name(recipe)
    config = replace(config, emulate=device.type != "cuda", pad_inner_dim=recipe == "tensorwise")
    settings = Float8Linear(1, 1, config=config, device="meta").linear_mm_config
    matmul = _Float8Matmul(matmul_with_hp_or_float8_args, settings, config)
    for module in (each for unit in model.units for each in unit.module.modules()):
        weight = getattr(module, "weight", None)
        if isinstance(module, Linear) and isinstance(weight, torch.nn.Parameter):
            sides = local_shard(weight).shape
            if len(sides) == 2 and not any(side % _ALIGNMENT for side in sides):
                module.matmul = matmul


@dataclass(frozen=True)
class _Float8Matmul:
    function: Any
    settings: Any
    config: Any

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, ends: None) -> Tensor:
        x, weight = to_compute_dtype(x), to_compute_dtype(weight)
        y = self.function.apply(x, weight.t(), self.settings, self.config)
        return y if bias is None else y + bias.to(y.dtype)
