"""Statistics of activations, attention, weights and gradients, read off an ordinary step."""

import math
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from bytelatent.core.shards import count_copies, local_shard
from bytelatent.models.attention_entropy import attention_entropy
from bytelatent.models.block import Block
from bytelatent.models.decoder import Decoder
from bytelatent.system.files import Row, append_rows
from bytelatent.train.loop import Callback, Loop


class _Part(NamedTuple):
    """Of one tensor on one rank."""

    size: float
    total: float
    squares: float
    largest: float


class Probes(Callback):
    def __init__(self, freq: int, path: Path) -> None:
        self._freq, self._path = freq, path
        self._hooks: list[RemovableHandle] = []
        self._seen: dict[tuple[str, str], list[_Part]] = defaultdict(list)
        self._visited: set[str] = set()  # in this forward pass

    def before_step(self, loop: Loop) -> None:
        self.close()  # what an interrupted step left
        if (loop.step + 1) % self._freq:
            return
        model = cast(Decoder, loop.model)
        self._hooks.append(model.register_forward_pre_hook(lambda *_: self._visited.clear()))
        for name, block in model.named_modules():
            if isinstance(block, Block):  # first in line, while FSDP has its weights whole
                hook = partial(self._see_block, model, name)
                self._hooks.append(block.register_forward_hook(hook, prepend=True))

    def after_step(self, loop: Loop) -> None:
        if loop.step % self._freq == 0:  # after a rollback, it may not be the awaited step
            for name, parameter in loop.model.named_parameters():
                if parameter.is_floating_point():
                    self._see("weight", name, parameter)
                if parameter.grad is not None:
                    self._see("gradient", name, parameter.grad)
            merged: dict[tuple[str, str], list[_Part]] = defaultdict(list)
            for key, parts in (
                each for seen in loop.world.gather(self._seen) for each in seen.items()
            ):
                merged[key] += parts
            if loop.world.is_main:
                append_rows(self._path, [_row(loop.step, *key, x) for key, x in merged.items()])
        self.close()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._seen.clear()

    def _see_block(
        self, model: Decoder, name: str, block: Block, inputs: Any, outputs: Any
    ) -> None:
        """A denoiser comes by again with its canvas, whose keys are not all that it sees."""
        if not torch.is_grad_enabled() or name in self._visited:
            return
        self._visited.add(name)
        self._see("activation", name, outputs[0])
        if not block.attends:
            return
        x, rotation, attend, borrowed, _, *shortcuts = inputs
        with torch.no_grad():
            x = block.scaled_stream(x, *shortcuts)
        entropies = attention_entropy(block, x, rotation, attend, borrowed, model.context)
        # Dropout scales the weights that it keeps, which lowers the mean by a known amount.
        kept = 1 - (model.config.attention_dropout or 0)
        self._see("attention_entropy", name, entropies - math.log(kept))

    @torch.no_grad()
    def _see(self, kind: str, name: str, tensor: Tensor) -> None:
        values, copies = local_shard(tensor).float(), count_copies(tensor)
        if values.numel():
            total, squares = values.sum().item(), values.square().sum().item()
            largest = values.abs().max().item()
            part = _Part(values.numel() / copies, total / copies, squares / copies, largest)
            self._seen[kind, name].append(part)


def _row(step: int, kind: str, name: str, parts: list[_Part]) -> Row:
    counts, totals, squares, largest = zip(*parts, strict=True)
    row = {"step": step, "kind": kind, "name": name, "count": round(count := sum(counts))}
    rms = (sum(squares) / count) ** 0.5
    return row | {"mean": sum(totals) / count, "rms": rms, "max": max(largest)}
