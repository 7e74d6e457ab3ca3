"""xformers' `memory_efficient_attention`, over all rows laid end to end."""

import logging
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bytelatent.core.errors import UserError
from bytelatent.core.masks import MaskSpec
from bytelatent.core.precision import to_compute_dtype
from bytelatent.core.transfers import on_host
from bytelatent.models.config import ModelConfig
from bytelatent.models.ops.kernels.scores import Scores, widen_heads
from bytelatent.models.ops.kernels.sdpa import repeat_heads

_REMEDY = "Install 'xformers>=0.0.35,<0.0.36', or set model.attn_impl=auto."


@dataclass(frozen=True)
class Xformers:
    bias: Any
    """The length of each document, as xformers describes it."""
    scores: Scores

    @classmethod
    def lower(cls, spec: MaskSpec, scores: Scores) -> "Xformers":
        if spec.branch_ids is not None or spec.open_block_start is not None:
            raise UserError(
                "xformers has no mask for branches or for a canvas. Set model.attn_impl=auto."
            )
        rows, length = spec.positions.shape
        lengths = [length] * rows
        if spec.segment_ids is not None:
            runs = (row.unique_consecutive(return_counts=True) for row in on_host(spec.segment_ids))
            lengths = torch.cat([counts for _, counts in runs]).tolist()
        masks = _library().attn_bias
        bias = masks.BlockDiagonalCausalMask.from_seqlens(lengths, device=spec.positions.device)
        return cls(bias if spec.window is None else bias.make_local_attention(spec.window), scores)

    # The bias holds Python lists that differ with every batch, and a block that had traced them
    # would be compiled anew each time. So a block is compiled up to here, and from here on.
    @torch.compiler.disable
    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        fmha, heads = _library(), query.shape[2]
        # Its backward pass has no grouped queries. Each becomes [1, rows * length, heads, width].
        joined = [
            repeat_heads(widen_heads(to_compute_dtype(x)), heads, dim=2).flatten(0, 1)[None]
            for x in (query, key, value)
        ]
        # Left to itself it would start with flash, whose backward pass it then refuses.
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        output = fmha.memory_efficient_attention(
            *joined,
            attn_bias=self.bias,
            p=self.scores.dropout,
            scale=self.scores.scale,
            op=fmha.MemoryEfficientAttentionCutlassOp if is_deterministic else None,
        )
        return output[..., : value.shape[3]].reshape(query.shape)


def check_xformers(config: ModelConfig, dtype: torch.dtype, device: torch.device) -> None:
    """Being installed proves nothing, so this attends once, both ways, with each layer's heads."""
    places = torch.arange(16, device=device).expand(2, -1)
    layers = {config.window_of(layer): config.of_layer(layer) for layer in range(config.n_layers)}
    for window, layer in layers.items():
        shape = (*places.shape, layer.n_heads, layer.head_width)
        x = torch.zeros(shape, dtype=dtype, device=device, requires_grad=True)
        scores = Scores.of(layer, device, training=True)
        attend = Xformers.lower(MaskSpec(places, window=window), scores)
        try:
            torch.autograd.grad(attend(x, x, x).sum(), x)
        except (RuntimeError, ValueError) as error:  # its NotImplementedError is the first
            raise UserError(
                f"xformers cannot attend with heads of {layer.head_width} in {dtype} on this GPU "
                f"with torch {torch.__version__}. Set model.attn_impl=auto. It says: {error}"
            ) from None


@cache
def _library() -> Any:
    """`xformers.ops.fmha`, able to run on any CUDA build of torch.

    Its attention kernels are all torch's own. Yet it refuses to call them unless its C++ library,
    which serves other features, has loaded, and that is built for one version of CUDA. So we lift
    that one condition, and hold back its warning that attention is unavailable.
    """
    log = logging.getLogger("xformers")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        from xformers.ops import fmha
    except (ImportError, OSError) as error:
        raise UserError(
            f"model.attn_impl=xformers needs xformers' attention, which fails to import: {error}. "
            + _REMEDY
        ) from None
    finally:
        log.setLevel(level)
    if not hasattr(fmha, "memory_efficient_attention"):
        raise UserError("This release of xformers has no attention of its own. " + _REMEDY)
    if torch.version.cuda is not None:
        fmha.common._built_with_cuda = True
    return fmha
