"""Muon's orthogonal updates, for matrices that may be cut among ranks in any way."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from bytelatent.core.shards import Region, region_of

_COEFFICIENTS = 3.4445, -4.775, 2.0315  # Jordan's, which trade exactness for a steep rise at 0
_ELEMENTS_IN_A_ROUND = 2**27  # that one rank assembles


def orthogonalized(matrices: Tensor, steps: int) -> Tensor:
    """[..., rows, columns], with singular values near 1, by the Newton-Schulz iteration."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalized(matrices.mT, steps).mT
    (a, b, c), x = _COEFFICIENTS, matrices.reshape(-1, *matrices.shape[-2:])
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.view(matrices.shape)


class _Job(NamedTuple):
    """One matrix, or those of the experts that some ranks share."""

    name: str
    shape: tuple[int, ...]
    parts: Mapping[int, Region]
    """Rank -> what it holds of that."""
    owner: int

    @property
    def senders(self) -> list[int]:
        """One for each part, of which there may be copies."""
        ranks = sorted(self.parts, key=lambda rank: rank == self.owner)
        return list({str(self.parts[rank]): rank for rank in ranks}.values())

    def shape_at(self, rank: int) -> torch.Size:
        return torch.Size(span.stop - span.start for span in self.parts[rank])


@dataclass(frozen=True)
class Orthogonalizer:
    """Each matrix goes whole to one rank and back, many at a time: two collectives in a round."""

    rounds: Sequence[Sequence[_Job]]
    rank: int
    ranks: int
    steps: int

    @classmethod
    def of(
        cls, matrices: Mapping[str, Tensor], steps: int, is_distributed: bool
    ) -> "Orthogonalizer":
        """Collective."""
        by_rank = [{name: (tuple(each.shape), region_of(each)) for name, each in matrices.items()}]
        if not is_distributed:
            return cls([[job] for job in _jobs(by_rank)], 0, 1, steps)
        mine, by_rank = by_rank[0], by_rank * dist.get_world_size()
        dist.all_gather_object(by_rank, mine)
        rounds, loads = list[list[_Job]]([[]]), [0] * len(by_rank)
        for job in _jobs(by_rank):
            if loads[job.owner] > _ELEMENTS_IN_A_ROUND:
                rounds, loads = [*rounds, []], [0] * len(by_rank)
            rounds[-1].append(job)
            loads[job.owner] += math.prod(job.shape)
        return cls(rounds, dist.get_rank(), len(by_rank), steps)

    @property
    def names(self) -> list[str]:
        """The matrices of which this rank holds a part, in the order in which it works on them."""
        return [job.name for jobs in self.rounds for job in jobs if self.rank in job.parts]

    def __call__(
        self, directions: Iterator[Tensor], device: torch.device
    ) -> Iterator[tuple[str, Tensor]]:
        """From this rank's part of each direction, in the order of `names`, to its update's."""
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        for jobs in self.rounds:
            mine = {job.name: next(directions).to(dtype) for job in jobs if self.rank in job.parts}
            if self.ranks == 1:
                yield from ((name, orthogonalized(x, self.steps)) for name, x in mine.items())
            else:
                yield from self._at_owners(jobs, mine, torch.empty(0, dtype=dtype, device=device))

    def _at_owners(
        self, jobs: Sequence[_Job], mine: Mapping[str, Tensor], empty: Tensor
    ) -> Iterator[tuple[str, Tensor]]:
        me = self.rank
        held, owned = (
            [job for job in jobs if me in job.parts],
            [job for job in jobs if job.owner == me],
        )
        parts = [(number, rank) for number, job in enumerate(owned) for rank in job.senders]
        arrived = self._trade(
            [(job.owner, mine[job.name]) for job in held if me in job.senders],
            [(rank, owned[number].shape_at(rank)) for number, rank in parts],
            empty,
        )
        wholes = [empty.new_empty(job.shape) for job in owned]
        for (number, rank), part in zip(parts, arrived, strict=True):
            wholes[number][owned[number].parts[rank]] = part
        updates = (orthogonalized(whole, self.steps) for whole in wholes)
        done = zip(owned, updates, strict=True)
        returned = self._trade(
            [(rank, update[region]) for job, update in done for rank, region in job.parts.items()],
            [(job.owner, job.shape_at(me)) for job in held],
            empty,
        )
        yield from zip((job.name for job in held), returned, strict=True)

    def _trade(
        self,
        outgoing: list[tuple[int, Tensor]],
        incoming: list[tuple[int, torch.Size]],
        empty: Tensor,
    ) -> list[Tensor]:
        """Each entry names the other rank. Two ranks list what they trade in the same order."""
        sent, expected = [0] * self.ranks, [0] * self.ranks
        for rank, tensor in outgoing:
            sent[rank] += tensor.numel()
        for rank, shape in incoming:
            expected[rank] += shape.numel()
        flat = [tensor.flatten() for _, tensor in sorted(outgoing, key=lambda each: each[0])]
        received = empty.new_empty(sum(expected))
        dist.all_to_all_single(received, torch.cat([empty, *flat]), expected, sent)
        order = sorted(range(len(incoming)), key=lambda number: incoming[number][0])
        pieces = dict(
            zip(order, received.split([incoming[n][1].numel() for n in order]), strict=False)
        )
        return [pieces[number].view(shape) for number, (_, shape) in enumerate(incoming)]


def _jobs(by_rank: Sequence[Mapping[str, tuple[tuple[int, ...], Region]]]) -> Iterator[_Job]:
    """Each goes to the one of its holders that has the least work so far."""
    holders: dict[tuple[str, int, tuple[int, ...]], dict[int, Region]] = defaultdict(dict)
    for rank, held in enumerate(by_rank):
        for name, (shape, region) in held.items():
            if all(span.stop > span.start for span in region):
                first, counts = (
                    region[0].start * (len(shape) - 2),
                    [s.stop - s.start for s in region[:-2]],
                )
                own = (*(slice(0, count) for count in counts), *region[-2:])
                holders[name, first, (*counts, *shape[-2:])][rank] = own
    work = [0] * len(by_rank)
    for (name, _, shape), parts in holders.items():
        owner = min(parts, key=work.__getitem__)
        work[owner] += math.prod(shape) * min(shape[-2:])
        yield _Job(name, shape, parts, owner)
