"""What a real run's weights would decide, for a run on the emulated GPU.

Its kernels compute nothing. Left to that, every token would go to one expert, a BLT's row would be
a single patch, and all rewards would tie. Typical values take their place, at no cost in launches.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest.mock import patch

import torch
from torch import Tensor

from bytelatent.core.byte_ids import FIRST_BYTE
from bytelatent.data.tokenizers import ByteTokenizer
from bytelatent.emulation.values import overwrite
from bytelatent.models.blt import model as blt_model
from bytelatent.models.blt.config import PatcherConfig
from bytelatent.models.blt.patching import Sample, patch_ends
from bytelatent.models.moe.experts import Experts
from bytelatent.posttrain.rewards import Question
from bytelatent.posttrain.rollouts import Rollouts
from bytelatent.posttrain.sampling import Completion, Judge, Order, Replica


@contextmanager
def typical_choices() -> Iterator[None]:
    """Within it, split experts are evenly loaded, and a BLT's patches have their mean size."""
    compute_at_holders = Experts._compute_at_holders

    def compute_evenly(experts: Experts, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        overwrite(ends, torch.arange(1, experts.count + 1) * len(rows) // experts.count)
        return compute_at_holders(experts, rows, weights, ends)

    def evenly_spaced_ends(config: PatcherConfig, sample: Sample) -> Tensor:
        ends = patch_ends(config, sample)
        patches_so_far = torch.arange(ends.shape[1] + 1) // config.patch_size
        overwrite(ends, patches_so_far.diff() > 0)
        return ends

    with (
        patch.object(Experts, "_compute_at_holders", compute_evenly),
        patch.object(blt_model, "patch_ends", evenly_spaced_ends),
    ):
        yield


def make_rollouts_typical(rollouts: Rollouts, vocab_size: int) -> None:
    """Every completion is as long as it may be, and neighbours get different rewards."""
    replica = None
    if isinstance(rollouts.sample, Replica):
        model = replace(rollouts.sample.model, tokenizer=_EndlessTokenizer(vocab_size))
        replica = replace(rollouts.sample, model=model)
    rollouts.sample = _FullLengthSampler(replica, rollouts.config.rollout.max_new_tokens)
    rollouts.judge = _AlternatingJudge([], 0.0, rollouts.world)


class _EndlessTokenizer(ByteTokenizer):
    """It lets sampling choose among all of the model's tokens, and none of them ends a text."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__({})
        self.vocab_size = vocab_size

    @property
    def end_ids(self) -> list[int]:
        return []

    def decode(self, tokens: Sequence[int]) -> str:
        return ""


@dataclass(frozen=True)
class _FullLengthSampler:
    replica: Replica | None
    """None where a separate job samples. That job is never submitted."""
    length: int

    def __call__(self, orders: Sequence[Order]) -> list[Completion]:
        if self.replica is not None:
            # The absent ranks mirror this one, so all must have the largest share.
            missing = -len(orders) % self.replica.world.layout.data
            self.replica([*orders, *[orders[-1]] * missing])
        tokens = ([FIRST_BYTE + number % 2] * self.length for number in range(len(orders)))
        return [Completion(each, "", has_ended=False) for each in tokens]

    def close(self) -> None:
        """It holds nothing open."""


class _AlternatingJudge(Judge):
    def __call__(self, cases: Sequence[tuple[Question, Completion]]) -> list[float]:
        return [float(number % 2) for number in range(len(cases))]
