"""Forward and backward, for a model that each rank runs from end to end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from bytelatent.core.batch import Batch
from bytelatent.core.precision import compute_in
from bytelatent.core.protocols import Objective
from bytelatent.models.decoder import Decoder


@dataclass(frozen=True)
class PlainExecutor:
    model: Decoder
    objective: Objective
    dtype: torch.dtype

    def accumulate_gradients(
        self, batches: Sequence[Batch], counts: Mapping[str, float]
    ) -> dict[str, Tensor]:
        totals: dict[str, Tensor] = {}
        for number, batch in enumerate(batches, 1):
            if isinstance(self.model, FSDPModule):  # replicas need to meet only once an update
                self.model.set_requires_all_reduce(number == len(batches))
            sums = self._forward(batch.to(self.model.device))
            terms = {name: total / (counts[name] or 1) for name, total in sums.items()}
            weighted = [weight * terms[name] for name, weight in self.objective.weights.items()]
            terms["loss"] = torch.stack(weighted).sum()
            terms["loss"].backward()
            totals = {name: term.detach() + totals.get(name, 0) for name, term in terms.items()}
        return totals

    def _forward(self, batch: Batch) -> dict[str, Tensor]:
        with compute_in(self.dtype, self.model.device):
            return self.model(
                batch.tokens,
                batch.positions,
                partial(self.objective.sums, batch),
                segment_ids=batch.segment_ids,
                branch_ids=batch.branch_ids,
            )
