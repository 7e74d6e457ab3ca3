"""The FLOPs that a token costs in the forward and the backward pass together."""

import torch
from torch import nn

from bytelatent.core.roles import Role, parameter_roles
from bytelatent.models.config import ModelConfig
from bytelatent.models.layers import Linear


def matmul_flops(part: nn.Module, config: ModelConfig) -> int:
    """A weight takes three products of 2 FLOPs each, or two if it needs no gradient itself."""
    flops, roles = 0, parameter_roles(part)
    for name, parameter in part.named_parameters():
        if parameter.requires_grad and roles[name].kind not in ("vector", "embedding"):
            flops += 6 * _met_by_a_token(parameter.shape, roles[name], config)
    for module in part.modules():
        if isinstance(module, Linear) and (module.quantized or not module.weight.requires_grad):
            flops += 4 * _met_by_a_token(module.shape, module.roles["weight"], config)
    return flops


def attention_flops(config: ModelConfig, layer: int, length: float) -> float:
    """Of the scores that causality and any window keep."""
    own = config.of_layer(layer)
    window = min(config.window_of(layer) or length, length)
    mean_keys_seen = window - window**2 / (2 * length)
    return 6 * own.n_heads * (own.head_width + own.value_width) * mean_keys_seen


def count_active(model: nn.Module, config: ModelConfig) -> int:
    """The weights that one token meets."""
    roles = parameter_roles(model)
    return sum(
        _met_by_a_token(parameter.shape, roles[name], config)
        for name, parameter in model.named_parameters()
    )


def _met_by_a_token(shape: torch.Size, role: Role, config: ModelConfig) -> int:
    if role.is_stack:
        return shape[1:].numel() * config.copies_of_tokens
    return shape.numel()
