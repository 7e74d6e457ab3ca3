"""The seams of the training loop. A feature is a component behind one of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from bytelatent.core.batch import Batch, SoftTargets
from bytelatent.core.schema import Divergence


class BatchSource(Protocol):
    def next_update(self) -> list[Batch]:
        """This rank's microbatches of the next update, on the host."""

    def state(self) -> dict[str, Any]:
        """This rank's share of what has been consumed, as JSON. No key may depend on the rank."""

    def statistics(self) -> dict[str, float]:
        """Running totals for the log, which the loop sums over the ranks."""

    def close(self) -> None: ...


class Head(Protocol):
    """Reads predictions off hidden states [n, dim], without holding all n rows of logits."""

    def cross_entropy(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of the targets' negative log-probabilities."""

    def divergence(
        self,
        hidden: Tensor,
        targets: SoftTargets,
        weights: Tensor,
        kind: Divergence = "forward_kl",
        temperature: float = 1.0,
        beta: float = 0.5,
    ) -> Tensor:
        """The weighted sum of the divergences from the targets. `beta` is their share in jsd."""

    def log_probs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """[n]: each target's log-probability. Its backward pass computes the logits again."""

    def log_probs_and_entropies(
        self, hidden: Tensor, targets: Tensor, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]: ...

    def log_probs_and_normalizers(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """[n] twice: with the logarithm of the softmax's denominator."""

    def logits_of(self, hidden: Tensor, tokens: Sequence[int]) -> Tensor:
        """[n, tokens]."""

    def values(self, hidden: Tensor) -> Tensor:
        """[n]: a reward or a value, from a model whose `heads` has one."""


class Objective(Protocol):
    """Turns a batch into named sums. It calls neither backward nor a collective.

    The loop divides each sum by the count of the same name over the whole global batch, so the
    result does not depend on how rows are split among ranks and microbatches. Terms in an optional
    `auxiliary_weights` are minimised as those in `weights` are, but are not in the logged loss.
    """

    if TYPE_CHECKING:  # At run time, a property would keep a subclass from assigning to it.

        @property
        def weights(self) -> Mapping[str, float]:
            """Each term's weight in the loss. Terms that are not named here are only logged."""

    def prepare(self, batch: Batch) -> Batch:
        """Readies a batch on the host, before it is counted."""
        return batch

    def counts(self, batch: Batch) -> dict[str, float]:
        """This batch's share of each term's denominator."""

    def sums(self, batch: Batch, head: Head, hidden: Tensor) -> dict[str, Tensor]:
        """Each term's numerator, from the final hidden states [rows, length, dim]."""


# A batch, the head and the final hidden states -> [n, ...], for the positions that have weight.
Reading = Callable[[Batch, Head, Tensor], Tensor]


class StoredTensors(Protocol):
    """Tensors that have been saved, by their names."""

    def shape_of(self, name: str) -> Sequence[int]: ...

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        """Of a sharded tensor, it reads this rank's part only."""


class Executor(Protocol):
    def accumulate_gradients(
        self, batches: Sequence[Batch], counts: Mapping[str, float]
    ) -> dict[str, Tensor]:
        """Runs forward and backward. Returns this rank's share of `loss` and of each term."""

    def score(self, batches: Sequence[Batch], read: Reading) -> list[Tensor]:
        """Runs forward without gradients or dropout. Returns what is read, on the host."""

    def score_on_device(self, batches: Sequence[Batch], read: Reading) -> list[Tensor] | None:
        """The same without waiting for the device. None on a rank that does not hold the head."""
