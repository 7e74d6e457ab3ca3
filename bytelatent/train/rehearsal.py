"""Lets the compiler see two lengths of row before the first update.

torch compiles a block for the first length that it meets, and again for any length once it meets a
second. Where most rows are padded to the same length, that would stall some later step.
"""

from collections.abc import Sequence
from dataclasses import fields, replace

import torch.nn.functional as F
from torch import Tensor

from bytelatent.core.batch import Batch
from bytelatent.core.protocols import Executor, Objective


def rehearse(
    executor: Executor, objective: Objective, batches: Sequence[Batch], padding: int
) -> None:
    """Runs the batches with more padding. The caller drops the gradients."""
    longer = [objective.prepare(_padded(batch, padding)) for batch in batches]
    executor.accumulate_gradients(longer, dict.fromkeys(objective.counts(longer[0]), 1.0))


def _padded(batch: Batch, padding: int) -> Batch:
    def pad(tensor: Tensor) -> Tensor:
        return F.pad(tensor, (0, padding)) if tensor.shape == batch.tokens.shape else tensor

    values = {each.name: getattr(batch, each.name) for each in fields(batch)}
    values |= {name: pad(value) for name, value in values.items() if isinstance(value, Tensor)}
    values["extras"] = {name: pad(tensor) for name, tensor in batch.extras.items()}
    return replace(batch, **values)
