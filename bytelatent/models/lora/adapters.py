"""Low-rank adapters on a frozen model."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bytelatent.core.errors import UserError, did_you_mean
from bytelatent.core.roles import Role
from bytelatent.core.shards import compute_weight
from bytelatent.models.decoder import Decoder
from bytelatent.models.initial_values import Constant, TruncatedNormal
from bytelatent.models.layers import Linear
from bytelatent.models.lora.config import LoraConfig
from bytelatent.models.lora.nf4 import Nf4Matrix
from bytelatent.models.ops.matmul import linear


class Adapter(nn.Module):
    """x -> scale * B A x."""

    def __init__(self, base: Linear, config: LoraConfig, is_local: bool) -> None:
        super().__init__()
        assert config.rank is not None
        self.scale, self.dropout, self.is_local = config.scale, config.dropout, is_local
        *stack, outputs, inputs = base.shape
        self.a = nn.Parameter(torch.empty(*stack, config.rank, inputs), not is_local)
        self.b = nn.Parameter(torch.empty(*stack, outputs, config.rank), not is_local)
        # The local rule cannot move a matrix whose output is zero.
        self.initial = {
            "a": TruncatedNormal((3 * inputs) ** -0.5),
            "b": TruncatedNormal(1e-4) if is_local else Constant(0.0),
        }
        self.roles = {"a": Role("readout", bool(stack)), "b": Role("other", bool(stack))}
        cut = base.shard_dims.get("weight")  # along its inputs, which a has, or its outputs
        self.shard_dims = {} if cut is None else {"a" if cut == -1 else "b": cut}
        self.sums: Tensor | None = None
        """For the local rule: the tokens seen, and the sums of x, Ax, (Ax)^2, BAx and (BAx)^2."""

    def forward(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        low = linear(F.dropout(x, self.dropout, self.training), compute_weight(self.a), ends=ends)
        if self.sums is None or not self.training:
            return linear(low * self.scale, compute_weight(self.b), ends=ends)
        high = F.linear(low, compute_weight(self.b))
        seen = [each.detach().flatten(0, -2).float() for each in (x, low, high)]
        parts = [torch.ones_like(seen[0][:, :1]), *seen[:2], seen[1] ** 2, seen[2], seen[2] ** 2]
        self.sums.add_(torch.cat([part.sum(0) for part in parts]))
        return high * self.scale


def adapt(model: Decoder, config: LoraConfig) -> None:
    """For a model on the meta device. Does nothing while LoRA is off."""
    if config.rank is None:
        return
    _check_names(model, config)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and config.is_trained(name))
    with torch.device("meta"):
        for layer, name, matrix in list(_matrices(model)):
            if targets_for(name) & set(config.targets):
                matrix.adapter = Adapter(matrix, config, is_local=layer < config.local_layers)
            if config.quantize and not matrix.weight.requires_grad:
                cut = matrix.shard_dims.get("weight")
                matrix.quantized = Nf4Matrix(
                    matrix.shape, config.block_size, cut, matrix.roles["weight"]
                )
                del matrix.weight


def targets_for(name: str) -> set[str]:
    """Any of them gives the matrix an adapter: `key_value_latent` answers to key and to value."""
    if ".experts." in name:
        return {"experts"}
    return set(name.rpartition(".")[2].split("_")) - {"latent"}


def _matrices(model: Decoder) -> Iterator[tuple[float, str, Linear]]:
    for unit in model.units:
        for name, module in unit.module.named_modules():
            if isinstance(module, Linear) and any(True for _ in module.parameters()):
                yield math.inf if unit.layer is None else unit.layer, name, module


def _check_names(model: Decoder, config: LoraConfig) -> None:
    present = {target for _, name, _ in _matrices(model) for target in targets_for(name)}
    present -= {"projection"}  # a BLT's, which no target names
    if not present & set(config.targets):
        raise UserError(f"lora.targets names none of this model's: {', '.join(sorted(present))}.")
    names = [f".{name}." for name, _ in model.named_parameters()]
    for module in config.trained:
        if not any(f".{module}." in name for name in names):
            words = {word for name in names for word in name.split(".")}
            advice = " A tied head is the embedding." * (module == "output")
            raise UserError(
                f"lora.trained: this model has no {module}.{advice or did_you_mean(module, words)}"
            )
