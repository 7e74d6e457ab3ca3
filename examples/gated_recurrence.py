"""A mixer: h[t] = keep[t] * h[t - 1] + (1 - keep[t]) * value[t], with gates from the input.

This is the recurrence of minGRU (https://arxiv.org/abs/2410.01201), with a gate on its output.

python -m apps.train +experiment=debug 'plugins=[examples/gated_recurrence.py]' \\
    'model.mixers=[gated_recurrence,attention]'
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bytelatent as bl


@bl.register_part("gated_recurrence")
class GatedRecurrence(bl.Mixer):
    def __init__(self, config: Any, layer: int, expansion: int = 1) -> None:
        super().__init__(config, layer)
        width = expansion * config.dim
        self.keep = nn.Linear(config.dim, width)
        self.value = nn.Linear(config.dim, width, bias=False)
        self.gate = nn.Linear(config.dim, width, bias=False)
        self.out = nn.Linear(width, config.dim, bias=False)

    def forward(self, x: Tensor, starts: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """x: [rows, length, dim]. starts: [rows, length]. state: [rows, width], the last h."""
        keep = self.keep(x).float().sigmoid()  # [rows, length, width]
        added = (1 - keep) * self.value(x)
        keep = keep.masked_fill(starts[..., None], 0.0)  # A new document remembers nothing.
        kept, h = scan(keep, added)
        if state is not None:
            h = h + kept * state[:, None]
        return self.out(h.to(x.dtype) * F.silu(self.gate(x))), h[:, -1]


def scan(keep: Tensor, added: Tensor) -> tuple[Tensor, Tensor]:
    """For each token: how much is left of a state from before the row, and h without that state.

    Each round doubles the tokens that a place has summed, so a row takes log2(length) rounds.
    """
    reach = 1
    while reach < keep.shape[1]:
        head, tail = slice(None, reach), slice(reach, None)
        added = torch.cat([added[:, head], added[:, tail] + keep[:, tail] * added[:, :-reach]], 1)
        keep = torch.cat([keep[:, head], keep[:, tail] * keep[:, :-reach]], 1)
        reach *= 2
    return keep, added
