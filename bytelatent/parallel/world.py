"""The ranks of a job, and the little that they tell each other outside FSDP."""

import atexit
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from bytelatent.core.errors import UserError
from bytelatent.parallel.layout import Layout
from bytelatent.parallel.leaving import leave_process_groups
from bytelatent.system.ranks import MEETING_FILE, Place, own_place

Value = TypeVar("Value")


@dataclass(frozen=True)
class World:
    """Every method is collective. Without a process group there is one rank and nothing to do."""

    device: torch.device
    rank: int = 0
    layout: Layout = field(default_factory=Layout)
    host_group: dist.ProcessGroup | None = None
    """On gloo, so that agreeing on Python values never waits for a GPU."""
    background_group: dist.ProcessGroup | None = None
    """For the thread that saves: sharing a group with training would mix up their messages."""
    timeout: timedelta = timedelta(minutes=30)

    @classmethod
    def alone(cls) -> "World":
        has_gpu = torch.cuda.is_available()
        return cls(torch.device(f"cuda:{torch.cuda.current_device()}" if has_gpu else "cpu"))

    @classmethod
    def join(cls, timeout_minutes: float = 30.0) -> "World":
        """Joins the ranks that the environment describes, or a group that exists already."""
        timeout = timedelta(minutes=timeout_minutes)
        if not dist.is_initialized():
            if (place := own_place()) is None:
                return cls.alone()
            _start_process_group(place, timeout)
        host, background = _side_groups(dist.group.WORLD, timeout)
        layout = Layout(data=dist.get_world_size())
        return cls(cls.alone().device, dist.get_rank(), layout, host, background, timeout)

    def laid_out(self, layout: Layout) -> "World":
        assert layout.ranks == self.size
        return replace(self, layout=layout)

    @property
    def size(self) -> int:
        return self.layout.ranks

    @property
    def pipeline_rank(self) -> int:
        return self.layout.place_of(self.rank)[0]

    @property
    def data_rank(self) -> int:
        """Ranks with the same one read the same rows."""
        return self.layout.place_of(self.rank)[1]

    @property
    def leads_its_data(self) -> bool:
        pipeline_rank, _, within = self.layout.place_of(self.rank)
        return pipeline_rank == within == 0

    @property
    def is_distributed(self) -> bool:
        return self.host_group is not None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.host_group)
        return values

    def sum_numbers(self, numbers: Mapping[str, float]) -> dict[str, float]:
        """Sums by name. Every rank must give the same names in the same order."""
        totals = torch.tensor(list(numbers.values()), dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(totals, group=self.host_group)
        return dict(zip(numbers, totals.tolist(), strict=True))

    def gather_over_data(self, value: Value) -> list[Value]:
        """One value for each data rank."""
        shares = self.gather([value] if self.leads_its_data else [])
        return [value for share in shares for value in share]

    def sum_over_data(self, numbers: Mapping[str, float]) -> dict[str, float]:
        """Each data rank counts once."""
        return self.sum_numbers(numbers if self.leads_its_data else dict.fromkeys(numbers, 0))

    def sum_tensors(self, scalars: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The same for scalars on the device, without waiting for it."""
        totals = torch.stack([scalar.float() for scalar in scalars.values()])
        if self.size > 1:
            dist.all_reduce(totals)
        return dict(zip(scalars, totals, strict=True))

    @contextmanager
    def together(self) -> Iterator[None]:
        """A barrier at which a `UserError` on any rank is raised on all, so that none hangs."""
        problem = None
        try:
            yield
        except UserError as error:
            problem = error
        if self.sum_numbers({"failed": problem is not None})["failed"]:
            raise next(error for error in self.gather(problem) if error is not None)


def _start_process_group(place: Place, timeout: timedelta) -> None:
    device = None
    if gpus := torch.cuda.is_available() and torch.cuda.device_count():
        if MEETING_FILE in os.environ and place.ranks > gpus:
            raise UserError(
                f"This machine has {gpus} GPU(s). Lower launcher.gpus_per_node to that."
            )
        # A scheduler may show each rank only its own GPU.
        device = torch.device("cuda", place.local_rank % gpus)
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if device else "gloo",
        place.meeting_point,
        timeout,
        world_size=place.ranks,
        rank=place.rank,
        device_id=device,
    )
    atexit.register(leave_process_groups)


@cache
def _side_groups(default_group: dist.ProcessGroup, timeout: timedelta) -> list[dist.ProcessGroup]:
    """Made once for each default group, however many runs a process trains."""
    return [dist.new_group(backend="gloo", timeout=timeout) for _ in range(2)]
