"""Forward and backward, for a model that each rank runs from end to end."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from bytelatent.core.batch import Batch
from bytelatent.core.precision import compute_in
from bytelatent.core.protocols import Objective
from bytelatent.core.seeds import derive_seed
from bytelatent.models.decoder import Decoder


@dataclass(frozen=True)
class PlainExecutor:
    model: Decoder
    objective: Objective
    dtype: torch.dtype
    seed: int

    def accumulate_gradients(
        self, batches: Sequence[Batch], counts: Mapping[str, float]
    ) -> dict[str, Tensor]:
        totals: dict[str, Tensor] = {}
        for number, batch in enumerate(batches, 1):
            if isinstance(self.model, FSDPModule):  # replicas need to meet only once an update
                self.model.set_requires_all_reduce(number == len(batches))
            # Seeded by the rows, so that a resume has no generator's state to restore.
            with _seeded(
                derive_seed(self.seed, "dropout", int(batch.row_ids[0])), self.model.device
            ):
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


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)
