"""The blocks' matmuls in float8, through torchao."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bytelatent.core.errors import UserError
from bytelatent.core.precision import to_compute_dtype
from bytelatent.core.shards import local_shard
from bytelatent.models.decoder import Decoder
from bytelatent.models.layers import Linear
from bytelatent.system.host import import_quietly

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
    config = replace(config, emulate=device.type != "cuda")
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
        rows = x.flatten(0, -2)  # [tokens, inputs]
        y = self.function.apply(_padded(rows), weight.t(), self.settings, self.config)
        y = y[: rows.shape[0]].unflatten(0, x.shape[:-1])
        return y if bias is None else y + bias.to(y.dtype)


def _padded(rows: Tensor) -> Tensor:
    """The weight's gradient is a sum over the tokens, and a float8 matmul sums 16 at a time. Rows
    of zeros change neither that sum nor any scale."""
    tokens = rows.shape[0]
    padding = (tokens + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT - tokens
    # The compiler drops a padding of nothing, and a branch on a varying length would recompile.
    if torch.compiler.is_compiling() or padding:
        return F.pad(rows, (0, 0, 0, padding))
    return rows
