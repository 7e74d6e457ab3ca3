"""Where the optimizer's moments are kept, and how they reach an update in fp32 on the device."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bytelatent.core.shards import local_shard, with_local_shard
from bytelatent.system.host_memory import Transfer, host_buffers

# Both moments of so many weights take 64 MB in fp32: enough to fill the bus, and little to hold.
_WEIGHTS_IN_A_BUCKET = 2**23
_ALIGNMENT = 32  # items, so that every moment of a bucket suits the vectorised kernels

# A parameter's name -> this rank's shards of its moments.
MomentsByName = dict[str, list[Tensor]]


class ResidentMoments:
    """In fp32 on the device, where an update changes them all at once and in place."""

    def __init__(self, parameters: Mapping[str, Tensor], count: int) -> None:
        self.stored = {
            name: [torch.zeros_like(parameter, dtype=torch.float32) for _ in range(count)]
            for name, parameter in parameters.items()
        }
        """Sharded as the parameters are."""

    def visit(self) -> Iterator[MomentsByName]:
        yield {name: list(map(local_shard, moments)) for name, moments in self.stored.items()}


class BucketedMoments:
    """In bf16, or in the host's memory, or both.

    Neighbouring parameters share a flat bucket, which takes one copy or cast each way. An update
    visits one bucket at a time, so the working copy stays small.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], count: int, dtype: torch.dtype, offload: bool
    ) -> None:
        shards = {name: local_shard(parameter) for name, parameter in parameters.items()}
        self._device, self._is_offloaded = next(iter(shards.values())).device, offload
        self._buckets = [
            _Bucket({name: shards[name].shape for name in names}, count)
            for names in split_by_size(shards)
        ]
        sizes = [bucket.size for bucket in self._buckets]
        if offload:
            raw = host_buffers([size * dtype.itemsize for size in sizes], self._device)
            self._flats = [buffer.view(dtype).zero_() for buffer in raw]
        else:
            self._flats = [torch.zeros(size, dtype=dtype, device=self._device) for size in sizes]
        self.stored = {
            name: [with_local_shard(parameters[name], moment) for moment in moments]
            for bucket, flat in zip(self._buckets, self._flats, strict=True)
            for name, moments in bucket.views_of(flat).items()
        }
        """Sharded as the parameters are."""

    def visit(self) -> Iterator[MomentsByName]:
        """Each bucket in fp32 on the device. Asking for the next stores what was changed in it."""
        flats = self._through_the_device() if self._is_offloaded else self._flats
        for flat, bucket in zip(flats, self._buckets, strict=True):
            working = flat.float()
            yield bucket.views_of(working)
            if working is not flat:
                flat.copy_(working)

    def _through_the_device(self) -> Iterator[Tensor]:
        """While one bucket is updated, the next arrives and the one before it leaves."""

        def fetch(number: int) -> tuple[Tensor, Transfer]:
            host = self._flats[number]
            flat = torch.empty(host.shape, dtype=host.dtype, device=self._device)
            return flat, Transfer(flat, host)

        upcoming = fetch(0)
        leaving = None
        for number, host in enumerate(self._flats):
            flat, arriving = upcoming
            if number + 1 < len(self._flats):
                upcoming = fetch(number + 1)
            arriving.wait()
            yield flat
            earlier, leaving = leaving, Transfer(host, flat)
            if earlier is not None:
                earlier.wait()
        if leaving is not None:
            leaving.wait()


Moments = ResidentMoments | BucketedMoments


@dataclass(frozen=True)
class _Bucket:
    """The layout of `count` moments for each of some parameters, in one flat tensor."""

    shapes: Mapping[str, torch.Size]
    count: int

    @property
    def size(self) -> int:
        return self.count * sum(_room_for(shape) for shape in self.shapes.values())

    def views_of(self, flat: Tensor) -> MomentsByName:
        views: MomentsByName = {name: [] for name in self.shapes}
        start = 0
        for name, shape in self.shapes.items():
            for _ in range(self.count):
                views[name].append(flat[start : start + shape.numel()].view(shape))
                start += _room_for(shape)
        return views


def _room_for(shape: torch.Size) -> int:
    return shape.numel() + -shape.numel() % _ALIGNMENT


def split_by_size(shards: Mapping[str, Tensor]) -> Sequence[list[str]]:
    """The names, in order, in runs that fill a bucket. A larger tensor is a run of its own."""
    runs: list[list[str]] = []
    weights = 0
    for name, shard in shards.items():
        if not runs or weights + shard.numel() > _WEIGHTS_IN_A_BUCKET:
            runs.append([])
            weights = 0
        runs[-1].append(name)
        weights += shard.numel()
    return runs
