"""Lowers a mask, once for each microbatch, to the form that an attention kernel takes.

| Kernel | Serves |
| --- | --- |
| `Sdpa` | Plain causal attention, dropout, and whatever no other kernel takes |
| `Flex` | Masks, soft-capping, sinks, ALiBi and ring attention, in training on a GPU |
| `Xformers` | `model.attn_impl=xformers` |
| `Varlen`, `FlexRanges` | Inference on a GPU, where every call has another shape |
| `tiles.Tiles` | Masks on a CPU |
"""

from dataclasses import replace

import torch

from bytelatent.core.errors import UserError
from bytelatent.core.masks import MaskSpec
from bytelatent.models.config import AttentionBackend, ModelConfig
from bytelatent.models.ops import tiles
from bytelatent.models.ops.kernels.flex import Flex
from bytelatent.models.ops.kernels.flex_ranges import FlexRanges
from bytelatent.models.ops.kernels.scores import (
    Attend,
    AttendToPart,
    Scores,
    softcapped,
    with_log_totals,
)
from bytelatent.models.ops.kernels.sdpa import Sdpa
from bytelatent.models.ops.kernels.varlen import Varlen
from bytelatent.models.ops.kernels.xformers import Xformers, check_xformers
from bytelatent.system.compilers import compiles_for_gpu

__all__ = [
    "Attend",
    "AttendToPart",
    "Flex",
    "FlexRanges",
    "Scores",
    "Sdpa",
    "Varlen",
    "Xformers",
    "check_trainable",
    "check_xformers",
    "lower",
    "lower_part",
    "softcapped",
    "with_log_totals",
]


def lower(spec: MaskSpec, scores: Scores, config: ModelConfig) -> Attend:
    backend = config.attn_impl
    if backend == "xformers":
        return Xformers.lower(spec, scores)
    if backend == "flex_attention":
        return Flex.lower(spec, scores)
    if spec.positions.is_cuda:
        return _lower_on_gpu(spec, scores, backend)
    length = spec.positions.shape[1]
    is_long = length >= tiles.SHORTEST_ROW and spec.part is None
    causal_pays = length <= tiles.LONGEST_CAUSAL_ROW and torch.is_grad_enabled()
    pays = is_long and (not spec.is_plain_causal or (causal_pays and scores.are_plain))
    can_tile = pays and not (scores.are_beyond_sdpa or scores.dropout)
    if backend == "auto" and can_tile and spec.positions.is_cpu:
        return tiles.Tiles.lower(spec, scores.scale, scores.slopes)
    return replace(Sdpa.lower(spec, scores), preferred=backend)


def lower_part(spec: MaskSpec, scores: Scores, config: ModelConfig) -> AttendToPart:
    """Of the fused kernels, only FlexAttention has a gradient for the softmax's denominator."""
    if config.attn_impl == "flex_attention" or (spec.positions.is_cuda and _can_flex(scores)):
        return Flex.lower(spec, scores).to_part
    return Sdpa.lower(spec, scores).to_part


def _lower_on_gpu(spec: MaskSpec, scores: Scores, backend: AttentionBackend) -> Attend:
    if backend != "auto":
        if scores.are_beyond_sdpa and _can_flex(scores):  # whichever of its kernels was asked for
            return Flex.lower(spec, scores)
        return replace(Sdpa.lower(spec, scores), preferred=backend)

    device, (rows, length) = spec.positions.device, spec.positions.shape
    has_whole_rows = spec.part is None and spec.open_block_start is None
    if torch.is_inference_mode_enabled() and has_whole_rows and not scores.dropout:
        if scores.are_plain and spec.segment_ids is None and spec.branch_ids is None:
            return Varlen.within([length] * rows, spec.window, scores.scale, device)
        if _can_flex(scores):
            return FlexRanges.lower(spec, scores, device)
    # SDPA computes every score under a mask, while FlexAttention skips the masked blocks.
    if not (spec.is_plain_causal and scores.are_plain) and _can_flex(scores):
        return Flex.lower(spec, scores)
    # cuDNN builds a plan for each new shape, so a run asks for it by name if its shapes are fixed.
    return replace(Sdpa.lower(spec, scores), preferred="flash")


def _can_flex(scores: Scores) -> bool:
    return not scores.dropout and compiles_for_gpu()


def check_trainable(backend: AttentionBackend, device: torch.device) -> None:
    if backend in ("flex_attention", "xformers") and device.type != "cuda":
        raise UserError(
            f"model.attn_impl={backend} needs a GPU to train, and there is none. "
            "Set model.attn_impl=auto."
        )
    if backend == "flex_attention" and not compiles_for_gpu():
        raise UserError(
            "model.attn_impl=flex_attention needs torch.compile, which cannot run here. Install a "
            "C++ compiler, Python's headers and Triton, or set model.attn_impl=auto."
        )
