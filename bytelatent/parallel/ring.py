"""Ring attention: queries stay, while keys and values go once round the ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bytelatent.core.masks import MaskSpec
from bytelatent.core.randomness import seeded
from bytelatent.core.seeds import derive_seed
from bytelatent.models.config import ModelConfig
from bytelatent.models.ops import kernels


def places_of(rank: int, ranks: int, length: int, device: torch.device) -> Tensor:
    """An early and a late piece of the row, so that causality leaves each rank the same work."""
    if ranks == 1:
        return torch.arange(length, device=device)
    pieces = torch.arange(length, device=device).view(2 * ranks, -1)
    return torch.cat([pieces[rank], pieces[-1 - rank]])


@dataclass(frozen=True)
class _Turn:
    """What this rank's queries have to do with one rank's keys."""

    queries: slice
    keys: slice
    attend: kernels.AttendToPart


@dataclass(frozen=True)
class Ring:
    group: dist.ProcessGroup
    turns: list[_Turn]
    scores: kernels.Scores

    @classmethod
    def lower(
        cls, spec: MaskSpec, scores: kernels.Scores, config: ModelConfig, group: dist.ProcessGroup
    ) -> "Ring":
        rank, ranks, length = group.rank(), group.size(), spec.positions.shape[1]
        places = [places_of(n, ranks, length, spec.positions.device) for n in range(ranks)]
        early, late = slice(length // ranks // 2), slice(length // ranks // 2, None)
        turns = []
        for source in ((rank - turn) % ranks for turn in range(ranks)):
            # The half that is left out lies wholly in the future.
            queries = late if source > rank else slice(None)
            keys = early if source < rank else slice(None)
            part = replace(spec, part=(places[rank][queries], places[source][keys]))
            turns.append(_Turn(queries, keys, kernels.lower_part(part, scores, config)))
        return cls(group, turns, scores)

    @torch.compiler.disable
    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output, log_totals = _RingAttention.apply(query, torch.stack([key, value]), self)
        return kernels.with_log_totals(output, log_totals) if self.scores.wants_totals else output

    def round(self, pair: Tensor) -> Iterator[tuple[_Turn, Tensor]]:
        """Each rank's keys and values. The next ones travel while these are used."""
        for turn in self.turns[:-1]:
            arriving, transfers = self.pass_on(pair)
            yield turn, pair
            pair = _after(transfers, arriving)
        yield self.turns[-1], pair

    def pass_on(self, x: Tensor, tag: int = 0) -> tuple[Tensor, list[dist.Work]]:
        rank, ranks, arriving = self.group.rank(), self.group.size(), torch.empty_like(x)
        steps = [(dist.isend, x, rank + 1), (dist.irecv, arriving, rank - 1)]
        return arriving, dist.batch_isend_irecv(
            [
                dist.P2POp(kind, tensor, group=self.group, tag=tag, group_peer=peer % ranks)
                for kind, tensor, peer in steps
            ]
        )


def _after(transfers: list[dist.Work], arriving: Tensor) -> Tensor:
    for transfer in transfers:
        transfer.wait()
    return arriving


class _RingAttention(torch.autograd.Function):
    """Saves only this rank's tensors. The backward pass goes round again, and redoes each turn."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, pair: Tensor, ring: Ring) -> tuple[Tensor, Tensor]:
        output = torch.zeros_like(query, dtype=torch.float32)
        log_total = torch.full_like(output[..., :1], -torch.inf)
        ctx.ring, ctx.seed = ring, _draw_seed(query.device) if ring.scores.dropout else 0
        with seeded(ctx.seed, query.device):
            for turn, visiting in ring.round(pair):
                mine = (slice(None), turn.queries)
                part, log_part = turn.attend(query[mine], *visiting[:, :, turn.keys])
                log_total[mine] = torch.logaddexp(log_total[mine], log_part)
                output[mine].lerp_(part.float(), (log_part - log_total[mine]).exp())
        output = output.to(query.dtype)
        ctx.save_for_backward(query, pair, output, log_total)
        return output, log_total

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor, total_grad: Tensor) -> tuple[Tensor, Tensor, None]:
        query, pair, output, log_total = ctx.saved_tensors
        query_grad, pair_grad = (torch.zeros_like(x, dtype=torch.float32) for x in (query, pair))
        transfers: list[dist.Work] = []
        with seeded(ctx.seed, query.device):
            for turn, visiting in ctx.ring.round(pair):
                mine, theirs = (slice(None), turn.queries), (slice(None), slice(None), turn.keys)
                inputs = [x.detach().requires_grad_() for x in (query[mine], visiting[theirs])]
                with torch.enable_grad():
                    part, log_part = turn.attend(inputs[0], *inputs[1])
                share = (log_part - log_total[mine]).exp()
                part_grad = output_grad[mine] * share
                log_grad = (part_grad * (part.float() - output[mine])).sum(-1, keepdim=True)
                log_grad += total_grad[mine] * share
                found = torch.autograd.grad(
                    (part, log_part), inputs, (part_grad.to(part.dtype), log_grad)
                )
                query_grad[mine] += found[0]
                # The keys' gradient follows them round, and is home one step after the last turn.
                _after(transfers, pair_grad)[theirs] += found[1]
                pair_grad, transfers = ctx.ring.pass_on(pair_grad, tag=1)
        return query_grad.to(query.dtype), _after(transfers, pair_grad).to(pair.dtype), None


def _draw_seed(device: torch.device) -> int:
    if device.type != "cuda":
        return int(torch.randint(2**62, ()))
    # Reading a number from a GPU would wait for it, but its generator's state is on the host.
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)  # as a draw would: Philox yields four numbers at a time
    return derive_seed(generator.initial_seed(), "ring", offset)
