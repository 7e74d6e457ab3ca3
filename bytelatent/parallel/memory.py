"""Ways for a block to keep less on the device until its backward pass."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from bytelatent.models.ops import grouped, products, tiles
from bytelatent.parallel.config import Operation

Forward = Callable[..., Any]  # takes its block first

_aten = torch.ops.aten
_COSTLY: dict[Operation, list[Any]] = {
    "matmul": [
        *(_aten.mm.default, _aten.addmm.default, _aten._scaled_mm.default),
        *(grouped.OPERATION, products.OPERATION),
    ],
    "attention": [
        _aten._scaled_dot_product_cudnn_attention.default,
        _aten._scaled_dot_product_efficient_attention.default,
        _aten._scaled_dot_product_flash_attention.default,
        _aten._scaled_dot_product_flash_attention_for_cpu.default,
        torch.ops.higher_order.flex_attention,
        tiles.OPERATION,
    ],
}
_RECOMPUTING = {
    f"ban_recompute_{case}": False
    for case in ("materialized_backward", "used_far_apart", "long_fusible_chains")
}


def compiled(forward: Forward, *, disable: bool, **options: Any) -> Forward:
    """Its backward pass forms norms' and activations' outputs again, in kernels that read their
    inputs anyway. By default the compiler keeps all that a matmul takes."""
    if disable:
        return forward
    function = torch.compile(forward, **options)
    recomputing = torch._functorch.config.patch(_RECOMPUTING)  # torch never frees one

    def compiled_forward(*inputs: Any, **named: Any) -> Any:
        with recomputing:
            return function(*inputs, **named)

    return compiled_forward


def recomputed(forward: Forward, **options: Any) -> Forward:
    def recomputed_forward(*inputs: Any) -> Any:
        return checkpoint(forward, *inputs, use_reentrant=False, **options)

    return recomputed_forward


def selectively_recomputed(forward: Forward, also: Collection[Operation]) -> Forward:
    kept = [each for kind, operations in _COSTLY.items() if kind not in also for each in operations]
    return recomputed(forward, context_fn=partial(create_selective_checkpoint_contexts, kept))
