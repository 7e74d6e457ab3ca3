"""Forward and backward, for a model that each rank runs from end to end."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from bytelatent.core.batch import Batch
from bytelatent.core.errors import UserError
from bytelatent.core.precision import compute_in
from bytelatent.core.protocols import Head, Objective, Reading
from bytelatent.core.randomness import seeded
from bytelatent.core.seeds import TOKEN_NOISE, derive_seed
from bytelatent.models.decoder import Decoder
from bytelatent.models.stage import Stage
from bytelatent.parallel.world import World

# Rows' seeds lie a prime apart, so that anything which goes by turns starts elsewhere in each.
_ROW_SERIALS = 1_048_583


@dataclass(frozen=True)
class ForwardPass:
    """One microbatch, through the model or a stage of it, to the terms of the loss."""

    model: Decoder
    objective: Objective
    dtype: torch.dtype
    seed: int
    world: World

    def terms(
        self,
        batch: Batch,
        counts: Mapping[str, float],
        stage: Stage | None = None,
        received: Sequence[Tensor] = (),
    ) -> Any:
        # Ranks that share a pass all find the same sums, and the loss is the total over ranks.
        copies = self.world.layout.ranks_per_pass

        def terms_of(batch: Batch, head: Head, hidden: Tensor) -> dict[str, Tensor]:
            sums = self.objective.sums(batch, head, hidden)
            terms = {name: total / (copies * counts[name] or 1) for name, total in sums.items()}
            weighted = [weight * terms[name] for name, weight in self.objective.weights.items()]
            # These add their gradients, and nothing to the value that is logged as the loss.
            for name, weight in getattr(self.objective, "auxiliary_weights", {}).items():
                weighted.append(weight * (terms[name] - terms[name].detach()))
            return terms | {"loss": torch.stack(weighted).sum()}

        with seeded(self._dropout_seed(batch, stage), self.world.device):
            return self.read(batch, terms_of, stage, received)

    def read(
        self,
        batch: Batch,
        read: Callable[[Batch, Head, Tensor], object],
        stage: Stage | None = None,
        received: Sequence[Tensor] = (),
    ) -> Any:
        """Takes a batch on the host. A stage that is not the last returns the next one's input."""
        batch = batch.to(self.world.device)
        row_seeds = batch.row_ids * _ROW_SERIALS + derive_seed(self.seed, TOKEN_NOISE) % 2**31
        with compute_in(self.dtype, self.world.device):
            return self.model(
                batch.tokens,
                batch.positions,
                partial(read, batch),
                segment_ids=batch.segment_ids,
                branch_ids=batch.branch_ids,
                lengths=batch.lengths,
                row_seeds=row_seeds,
                stage=stage,
                received=received,
                **batch.model_inputs,
            )

    @contextmanager
    def scoring(self) -> Iterator[None]:
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train()
            for module in self.model.modules():  # some wait, gathered, for a backward pass
                if isinstance(module, FSDPModule):
                    module.reshard()

    def _dropout_seed(self, batch: Batch, stage: Stage | None) -> int:
        """From the rows, so that a resume has no generator's state to restore. Stages, and ranks
        with other tokens or heads of those rows, draw other masks."""
        within = self.world.layout.place_of(self.world.rank)[2]
        return derive_seed(self.seed, "dropout", int(batch.row_ids[0]), within, str(stage))


@dataclass
class PlainExecutor:
    forward: ForwardPass
    keeps_weights: bool = False
    """FSDP gathers them once in an update, for all its microbatches."""
    holds_gradients: bool = False
    """They add up unsharded, and FSDP reduces them once in an update."""
    _has_unreduced_gradients: bool = False

    def accumulate_gradients(
        self, batches: Sequence[Batch], counts: Mapping[str, float]
    ) -> dict[str, Tensor]:
        if self._has_unreduced_gradients:  # They lie within FSDP, where `zero_grad` does not reach.
            raise UserError(
                "An error cut the last update short, and its gradients would count twice. "
                "Make a new Trainer, which goes on from the newest checkpoint."
            )
        holds_any = self.holds_gradients and len(batches) > 1
        self._has_unreduced_gradients = holds_any and self.forward.world.is_distributed
        totals: dict[str, Tensor] = {}
        for number, batch in enumerate(batches, 1):
            self._tell_fsdp(is_last=number == len(batches))
            terms = self.forward.terms(batch, counts)
            terms["loss"].backward()
            totals = {name: term.detach() + totals.get(name, 0) for name, term in terms.items()}
        self._has_unreduced_gradients = False
        return totals

    def score(self, batches: Sequence[Batch], read: Reading) -> list[Tensor]:
        return all_to_host(self.score_on_device(batches, read))

    def score_on_device(self, batches: Sequence[Batch], read: Reading) -> list[Tensor]:
        with self.forward.scoring():
            return [self.forward.read(batch, read) for batch in batches]

    def _tell_fsdp(self, is_last: bool) -> None:
        """What it may put off until the update's last microbatch."""
        if isinstance(model := self.forward.model, FSDPModule):
            model.set_reshard_after_backward(is_last or not self.keeps_weights)
            model.set_requires_gradient_sync(is_last or not self.holds_gradients)
            model.set_requires_all_reduce(is_last)  # Copies of the model always meet just once.


def all_to_host(scores: Sequence[Tensor]) -> list[Tensor]:
    """Tensors [n, ...] that differ only in n travel as one, so the host waits only once."""
    if not scores or scores[0].is_cpu:
        return list(scores)
    parts = torch.cat(list(scores)).cpu().split([len(each) for each in scores])
    return [part.clone() for part in parts]  # A pickled view would take the whole tensor along.
