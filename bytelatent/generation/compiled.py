"""Runs a decoding step's blocks compiled, with one graph for each kind of block.

The graph knows the number of tokens only as a symbol, and of the cache it knows nothing: storing
and attending are one opaque operation in it. So no row that finishes, and no later call with other
prompts, has it compiled again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from bytelatent.models.block import Block
from bytelatent.models.caches.cache import Cached
from bytelatent.models.caches.slot_cache import SlotLayer
from bytelatent.models.decoder import Decoder
from bytelatent.models.positions import Rotation
from bytelatent.models.shortcuts import ShortcutInputs
from bytelatent.system.compilers import allow_many_graphs, compiles_for_gpu

# An operation takes only tensors and numbers, so it finds the running block's cache here.
_running: ContextVar[SlotLayer] = ContextVar("running")


@contextmanager
def compiled_steps(model: Decoder) -> Iterator[None]:
    """Within it, blocks run compiled in each pass that goes on from a cache of slots.

    Prompts run uncompiled: they are read once, and their matmuls take far longer than the rest.
    """
    blocks = [each for each in model.modules() if isinstance(each, Block)]
    # Two streams of text may take turns with one model.
    blocks = [each for each in blocks if not isinstance(each.forward, _StepForward)]
    if not _compiles(model.device):
        blocks = []
    earlier = [vars(block).get("forward") for block in blocks]  # training wraps it too
    for block in blocks:
        sinks = model.config.attention_sinks
        vars(block)["forward"] = _StepForward(block, block.forward, model.in_lockstep, sinks)
    try:
        yield
    finally:
        for block, forward in zip(blocks, earlier, strict=True):
            del block.forward
            if forward is not None:
                vars(block)["forward"] = forward


def _compiles(device: torch.device) -> bool:
    return device.type == "cuda" and compiles_for_gpu()


@dataclass(frozen=True)
class _StepForward:
    """Stands in for a block's `forward`, so hooks such as FSDP's stay outside the graph."""

    block: Block
    otherwise: Callable[..., Any]
    may_break: bool
    """A collective within the block may break its graph."""
    sinks: bool

    def __call__(
        self,
        x: Tensor,
        rotation: Rotation | None,
        attend: Any,
        borrowed: Any,
        token_info: Any,
        shortcuts: ShortcutInputs | None = None,
    ) -> Any:
        inputs = (x, rotation, attend, borrowed, token_info, shortcuts)
        if not isinstance(attend, Cached):
            return self.otherwise(*inputs)
        if attend.is_new or not isinstance(attend, SlotLayer):
            # Prompts do not go by `otherwise`, which training may have compiled for its own shape.
            return type(self.block).forward(self.block, *inputs)
        shortcuts = tree_map_only(Tensor, _as_one_row, shortcuts)
        rotation = rotation and Rotation(*map(_as_one_row, rotation))
        borrowed = borrowed and tuple(map(_as_one_row, borrowed))
        outer = _running.set(attend)
        try:
            run = _compiled_block(self.may_break)
            y, *others = run(self.block, _as_one_row(x), rotation, borrowed, shortcuts, self.sinks)
        finally:
            _running.reset(outer)
        return y.view(*x.shape[:2], -1), *others


def _as_one_row(x: Tensor) -> Tensor:
    """[rows, length, ...] -> [1, any number of tokens, ...]."""
    row = x.reshape(1, -1, *x.shape[2:])
    torch._dynamo.maybe_mark_dynamic(row, 1)
    return row


def _run_block(
    block: Block,
    x: Tensor,
    rotation: Rotation | None,
    borrowed: Any,
    shortcuts: ShortcutInputs | None,
    wants_totals: bool,
) -> Any:
    attend = _OpaqueLayer(wants_totals)
    return type(block).forward(block, x, rotation, attend, borrowed, None, shortcuts)


@cache
def _compiled_block(may_break: bool) -> Callable[..., Any]:
    allow_many_graphs()
    # The graph after a break does not know which sizes were marked, so all of them are symbols.
    return torch.compile(_run_block, dynamic=True if may_break else None)


class _OpaqueLayer(Cached):
    def __init__(self, wants_totals: bool) -> None:
        self.wants_totals = wants_totals

    def __call__(self, query: Tensor, *parts: Tensor) -> Tensor:
        return _attend_with_cache(query, torch.stack(parts), self.wants_totals)


@torch.library.custom_op("bytelatent::attend_with_cache", mutates_args=())
def _attend_with_cache(query: Tensor, parts: Tensor, wants_totals: bool) -> Tensor:
    """It writes to the cache, but no other operation of the graph reads that."""
    return _running.get().with_stacked(query, parts).contiguous()


@_attend_with_cache.register_fake
def _(query: Tensor, parts: Tensor, wants_totals: bool) -> Tensor:
    if wants_totals:
        return query.new_empty(*query.shape[:3], query.shape[3] + 1, dtype=torch.float32)
    return query.new_empty(query.shape)
