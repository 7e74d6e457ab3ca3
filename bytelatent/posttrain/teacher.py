"""Gives each batch a teacher's predictions, in `soft_targets`.

They are kept as the teacher's final hidden states and its head. The student's head forms the
logits of both models, one chunk at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import torch.nn.functional as F
from torch import Tensor

from bytelatent.core.batch import Batch, SoftTargets
from bytelatent.core.precision import to_compute_dtype
from bytelatent.core.protocols import Head, Reading
from bytelatent.models.head import VocabularyHead

# Runs the teacher on batches, and returns what is read of each. None on a pipeline's ranks that do
# not hold the head, and so need nothing.
Forward = Callable[[Sequence[Batch], Reading], list[Tensor] | None]


class Teacher:
    """The sizes are those of the two models' vocabularies, which may be padded differently."""

    def __init__(
        self, forward: Forward, own_size: int, student_size: int, is_sharded: bool
    ) -> None:
        self._forward = forward
        self._is_sharded = is_sharded
        self._own_size = own_size
        self._student_size = student_size
        self._head: SoftTargets | None = None

    def teach(self, batches: Sequence[Batch]) -> list[Batch]:
        """Collective. The predictions stay on the device, so the host does not wait for them."""
        states = self._forward([self._as_input(batch) for batch in batches], self._read)
        if states is None or self._head is None:
            return list(batches)
        return [
            replace(batch, soft_targets=replace(self._head, hidden=hidden))
            for batch, hidden in zip(batches, states, strict=True)
        ]

    def _as_input(self, batch: Batch) -> Batch:
        """A student can sample a reserved id that has no text, and no row in this vocabulary."""
        return replace(batch, tokens=batch.tokens.clamp(max=self._own_size - 1), model_inputs={})

    def _read(self, batch: Batch, head: Head, hidden: Tensor) -> Tensor:
        """[rows, length, dim] -> [n, dim]."""
        states = to_compute_dtype(batch.select(hidden))
        if self._head is None:
            self._head = self._keep_head(cast(VocabularyHead, head), states)
        return states

    def _keep_head(self, head: VocabularyHead, states: Tensor) -> SoftTargets:
        """A sharded head is whole only during its model's pass. It never changes, so once does."""
        holders = head.vocabulary.holders

        def as_the_students(rows: Tensor) -> Tensor:
            """This rank's rows of the teacher's vocabulary -> its rows of the student's."""
            if self._own_size != self._student_size:
                whole = holders.gather(rows, 0, self._own_size)
                missing = self._student_size - self._own_size  # F.pad cuts where this is negative.
                rows = holders.own(F.pad(whole, (0, 0) * (rows.ndim - 1) + (0, missing)))
            # FSDP frees what it has gathered, and a slice would keep its whole tensor alive.
            return rows.to(states.dtype, copy=self._is_sharded)

        return SoftTargets(
            hidden=states.new_empty(0, states.shape[1]),
            weight=as_the_students(head.weight),
            bias=None if head.bias is None else as_the_students(head.bias),
            softcap=head.vocabulary.softcap,
            vocab_size=min(self._own_size, self._student_size),
        )
