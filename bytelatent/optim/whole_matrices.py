"""Brings each sharded matrix whole to one rank and back, for optimizers that need all of it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from bytelatent.core.shards import Region, region_of
from bytelatent.optim.groups import TrainedParameter

# A round ends once one rank would assemble more than this.
_ELEMENTS_IN_A_ROUND = 2**27


class Matrix(NamedTuple):
    """One parameter, or of a stack of experts those that some ranks share."""

    name: str
    shape: tuple[int, ...]
    first_in_stack: int | None
    """None unless it is a stack."""
    regions: Mapping[int, Region]
    """Rank -> the part of it which that rank holds."""
    owner: int
    """The rank that gets it whole."""

    @property
    def senders(self) -> list[int]:
        """One rank for each part, of which there may be copies. The owner goes before others."""
        by_region = {}
        for rank in sorted(self.regions, key=lambda rank: rank == self.owner):
            by_region[str(self.regions[rank])] = rank
        return list(by_region.values())

    def shape_at(self, rank: int) -> torch.Size:
        return torch.Size(span.stop - span.start for span in self.regions[rank])


class _Held(NamedTuple):
    """What one rank tells the others of a parameter."""

    shape: tuple[int, ...]
    region: Region
    is_stack: bool


class WholeMatrices:
    """Many matrices travel at a time, in rounds of one all-to-all each way.

    All ranks go through all of the `rounds` together. Making one is collective too.
    """

    def __init__(
        self,
        parameters: Mapping[str, TrainedParameter],
        is_distributed: bool,
        device: torch.device,
        are_batched: bool = False,
    ) -> None:
        """A lone process takes one matrix in each round, unless they `are_batched`."""
        self._device = device
        self._rank = dist.get_rank() if is_distributed else 0
        self._ranks = dist.get_world_size() if is_distributed else 1
        mine = {
            name: _Held(tuple(each.tensor.shape), region_of(each.tensor), each.role.is_stack)
            for name, each in parameters.items()
        }
        by_rank = [mine] * self._ranks
        if is_distributed:
            dist.all_gather_object(by_rank, mine)
        matrices = list(_assign_owners(by_rank))
        self.rounds = [[each] for each in matrices]
        if is_distributed or are_batched:
            self.rounds = _in_rounds(matrices)

    def held(self, matrices: Sequence[Matrix]) -> list[Matrix]:
        """Those of which this rank holds a part."""
        return [matrix for matrix in matrices if self._rank in matrix.regions]

    def owned(self, matrices: Sequence[Matrix]) -> list[Matrix]:
        return [matrix for matrix in matrices if matrix.owner == self._rank]

    def gather(
        self, matrices: Sequence[Matrix], parts: Mapping[str, Tensor], dtype: torch.dtype
    ) -> list[Tensor]:
        """Takes this rank's `parts` of a round's matrices, and returns those that it owns."""
        if self._ranks == 1:
            return [parts[matrix.name] for matrix in matrices]
        outgoing = [
            (matrix.owner, parts[matrix.name])
            for matrix in matrices
            if self._rank in matrix.senders
        ]
        owned = self.owned(matrices)
        incoming = [(rank, matrix.shape_at(rank)) for matrix in owned for rank in matrix.senders]
        arrived = iter(self._all_to_all(outgoing, incoming, dtype))
        wholes = []
        for matrix in owned:
            whole = torch.empty(matrix.shape, dtype=dtype, device=self._device)
            for rank in matrix.senders:
                whole[matrix.regions[rank]] = next(arrived)
            wholes.append(whole)
        return wholes

    def scatter(
        self, matrices: Sequence[Matrix], wholes: Sequence[Tensor], dtype: torch.dtype
    ) -> dict[str, Tensor]:
        """The way back: from the matrices that this rank owns to its parts of all, by name."""
        held = self.held(matrices)
        if self._ranks > 1:
            outgoing = [
                (rank, whole[region])
                for matrix, whole in zip(self.owned(matrices), wholes, strict=True)
                for rank, region in matrix.regions.items()
            ]
            incoming = [(matrix.owner, matrix.shape_at(self._rank)) for matrix in held]
            wholes = self._all_to_all(outgoing, incoming, dtype)
        return {matrix.name: part for matrix, part in zip(held, wholes, strict=True)}

    def _all_to_all(
        self,
        outgoing: list[tuple[int, Tensor]],
        incoming: list[tuple[int, torch.Size]],
        dtype: torch.dtype,
    ) -> list[Tensor]:
        """Each entry names the other rank. Two ranks list what they trade in the same order."""
        sent_sizes, received_sizes = [0] * self._ranks, [0] * self._ranks
        for rank, tensor in outgoing:
            sent_sizes[rank] += tensor.numel()
        for rank, shape in incoming:
            received_sizes[rank] += shape.numel()

        nothing = torch.empty(0, dtype=dtype, device=self._device)
        by_rank = sorted(outgoing, key=lambda entry: entry[0])
        sent = torch.cat([nothing, *(tensor.flatten() for _, tensor in by_rank)])
        received = nothing.new_empty(sum(received_sizes))
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes)

        next_start = [sum(received_sizes[:rank]) for rank in range(self._ranks)]
        pieces = []
        for rank, shape in incoming:
            pieces.append(received.narrow(0, next_start[rank], shape.numel()).view(shape))
            next_start[rank] += shape.numel()
        return pieces


def _assign_owners(by_rank: Sequence[Mapping[str, _Held]]) -> Iterator[Matrix]:
    """Each matrix goes to the one of its holders that has the least work so far."""
    holders: dict[tuple[str, tuple[int, ...], int | None], dict[int, Region]] = defaultdict(dict)
    for rank, parameters in enumerate(by_rank):
        for name, (shape, region, is_stack) in parameters.items():
            if any(span.stop == span.start for span in region):
                continue
            first_in_stack = None
            if is_stack:  # Experts on different ranks have nothing to do with each other.
                first_in_stack, count = region[0].start, region[0].stop - region[0].start
                shape, region = (count, *shape[1:]), (slice(0, count), *region[1:])
            holders[name, shape, first_in_stack][rank] = region
    work = [0] * len(by_rank)
    for (name, shape, first_in_stack), regions in holders.items():
        owner = min(regions, key=work.__getitem__)
        work[owner] += math.prod(shape) * min(shape[-2:])
        yield Matrix(name, shape, first_in_stack, regions, owner)


def _in_rounds(matrices: Sequence[Matrix]) -> list[list[Matrix]]:
    rounds: list[list[Matrix]] = [[]]
    elements: dict[int, int] = defaultdict(int)
    for matrix in matrices:
        if elements[matrix.owner] > _ELEMENTS_IN_A_ROUND:
            rounds.append([])
            elements.clear()
        rounds[-1].append(matrix)
        elements[matrix.owner] += math.prod(matrix.shape)
    return rounds
