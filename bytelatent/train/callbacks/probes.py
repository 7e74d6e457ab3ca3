"""Sizes of activations, weights and gradients, read off an ordinary step."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from bytelatent.core.files import append_rows
from bytelatent.core.shards import local_shard
from bytelatent.train.loop import Callback, Loop


class Probes(Callback):
    def __init__(self, freq: int, watched: Mapping[str, nn.Module], path: Path) -> None:
        self._freq, self._watched, self._path = freq, watched, path
        self._hooks: list[RemovableHandle] = []
        # (kind, name) -> for each tensor seen: its sum of squares, size and largest magnitude
        self._seen: dict[tuple[str, str], list[tuple[float, int, float]]] = {}

    def before_step(self, loop: Loop) -> None:
        if (loop.step + 1) % self._freq == 0:
            self._hooks = [
                module.register_forward_hook(partial(self._see_output, name))
                for name, module in self._watched.items()
            ]

    def after_step(self, loop: Loop) -> None:
        if loop.step % self._freq:
            self.close()  # after a rollback, this is not the step that was awaited
            return
        for name, parameter in loop.model.named_parameters():
            if parameter.is_floating_point():
                self._see("weight", name, parameter)
            if parameter.grad is not None:
                self._see("gradient", name, parameter.grad)
        by_rank, rows = loop.world.gather(self._seen), []
        for kind, name in dict.fromkeys(key for seen in by_rank for key in seen):
            parts = (part for seen in by_rank for part in seen.get((kind, name), ()))
            squares, sizes, largest = zip(*parts, strict=True)
            rms = (sum(squares) / sum(sizes)) ** 0.5
            rows.append(
                {"step": loop.step, "kind": kind, "name": name, "rms": rms, "max": max(largest)}
            )
        if loop.world.is_main:
            append_rows(self._path, rows)
        self.close()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._seen = {}

    def _see_output(self, name: str, module: nn.Module, inputs: object, outputs: Any) -> None:
        self._see("activation", name, outputs[0])

    @torch.no_grad()
    def _see(self, kind: str, name: str, tensor: Tensor) -> None:
        values = local_shard(tensor).float()
        largest = values.abs().max().item() if values.numel() else 0.0
        part = (values.square().sum().item(), values.numel(), largest)
        self._seen.setdefault((kind, name), []).append(part)
