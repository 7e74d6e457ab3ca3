"""Transfers between the neighbouring ranks of a pipeline, each way on a link of its own.

NCCL runs all transfers of one process group one after another. On a single group, a send that
waits for a busy neighbour would hold up the receipts behind it, and the other neighbour's too.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

import torch
import torch.distributed as dist
from torch import Tensor

from bytelatent.parallel.mesh import Mesh

# The source and the target, as ranks of the pipeline.
Link = tuple[int, int]


def assign_groups(ranks: int) -> dict[Link, int]:
    """Numbers the process group of each link in a ring, so that no rank has two links in one.

    Links with no rank in common can share a group, so a pipeline of any length needs at most six.
    """
    onward = [(rank, (rank + 1) % ranks) for rank in range(ranks)]
    backward = [(target, source) for source, target in onward]
    numbers: dict[Link, int] = {}
    for link in dict.fromkeys(onward + backward):
        taken = {number for other, number in numbers.items() if set(other) & set(link)}
        numbers[link] = next(number for number in count() if number not in taken)
    return numbers


class Links:
    """This rank's links. Transfers on one link keep their order, and wait for no other link."""

    def __init__(self, mesh: Mesh) -> None:
        """Collective."""
        self._pipeline, self._rank = mesh.pipeline, mesh.world.pipeline_rank
        numbers = assign_groups(mesh.world.layout.pipeline)
        groups = [mesh.pipeline_copy(number) for number in range(max(numbers.values()) + 1)]
        self._groups = {link: groups[n] for link, n in numbers.items() if self._rank in link}
        self._connect(mesh.world.device)

    def send(self, tensor: Tensor, target: int) -> dist.P2POp:
        """Describes a transfer, for `start`."""
        return dist.P2POp(dist.isend, tensor, group=self._pipeline, group_peer=target)

    def receive(self, tensor: Tensor, source: int) -> dist.P2POp:
        return dist.P2POp(dist.irecv, tensor, group=self._pipeline, group_peer=source)

    def start(self, transfers: Sequence[dist.P2POp]) -> list[dist.Work]:
        """Like `dist.batch_isend_irecv`, for transfers described on the pipeline's own group."""
        by_link: dict[Link, list[dist.P2POp]] = defaultdict(list)
        for transfer in transfers:
            peer = transfer.group_peer
            link = (self._rank, peer) if transfer.op is dist.isend else (peer, self._rank)
            by_link[link].append(
                dist.P2POp(transfer.op, transfer.tensor, group=self._groups[link], group_peer=peer)
            )
        # A GPU may run two streams in turn. If all ranks start their links in one order, two
        # ranks that send to each other do not deadlock even then.
        return [work for link in sorted(by_link) for work in dist.batch_isend_irecv(by_link[link])]

    def finish(self, transfers: Sequence[dist.P2POp]) -> None:
        """Starts them and waits. On a GPU it is the stream that waits, and not the host."""
        for work in self.start(transfers):
            work.wait()

    def _connect(self, device: torch.device) -> None:
        """NCCL blocks the host in a link's first transfer until the peer joins it. Inside a
        schedule, that peer may be blocked on another link."""
        for source, target in sorted(self._groups):
            token = torch.zeros(1, device=device)
            is_mine = source == self._rank
            self.finish([self.send(token, target) if is_mine else self.receive(token, source)])
