"""Compute precision."""

import torch

from bytelatent.core.schema import Precision

DTYPES: dict[Precision, torch.dtype] = {"bf16": torch.bfloat16, "fp32": torch.float32}


def compute_in(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Casts fp32 masters for each matmul, as FSDP does when it gathers them."""
    # A cast that is cached in a pass without gradients would cut off those of a later pass.
    return torch.autocast(device.type, torch.bfloat16, dtype == torch.bfloat16, cache_enabled=False)


def to_compute_dtype(tensor: torch.Tensor) -> torch.Tensor:
    """For the operations that autocast leaves alone."""
    kind = tensor.device.type
    # The meta device has no autocast, and asking torch for that would break a graph in torch 2.11.
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor
