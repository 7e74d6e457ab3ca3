"""One rank of a job whose other ranks are absent."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory
import torch.testing._internal.distributed.fake_pg  # This registers the back end "fake".

from bytelatent.parallel import world

_NCCL_ID_BYTES = 128
# A process group may outlive its job, and does not keep a store that is written in Python alive.
_STORES: list[dist.Store] = []


@contextmanager
def as_rank(rank: int, ranks: int) -> Iterator[None]:
    """Joins a real NCCL process group. Each peer seems to hold what this rank holds."""
    torch.cuda.set_device(0)
    _STORES.append(store := _StoreOfAbsentPeers())
    dist.init_process_group("nccl", store=store, rank=rank, world_size=ranks)
    try:
        # A checkpoint is planned among the ranks that write it, so this one plans it alone.
        side_groups = [dist.new_group(backend="fake"), dist.new_group([rank], backend="gloo")]
        with (
            patch.object(world, "_side_groups", return_value=side_groups),
            patch.object(world.World, "gather_over_data", _mirror_over_data),
            # Asynchronous TP maps its peers' memory. This is torch's way to run it without them.
            symmetric_memory._test_mode(),
        ):
            yield
    finally:
        dist.destroy_process_group()


def _mirror_over_data(ranks: world.World, value: object) -> list[object]:
    """Only one rank speaks for each data rank, and this one may not be among them."""
    return [value] * ranks.layout.data


class _StoreOfAbsentPeers(dist.Store):
    """It never waits. All that NCCL reads from a peer is a communicator's id, and any will do."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else value

    def get(self, key: str) -> bytes:
        return self._values.get(key, bytes(_NCCL_ID_BYTES))

    def add(self, key: str, amount: int) -> int:
        total = int(self._values.get(key, b"0")) + amount
        self.set(key, str(total))
        return total

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def delete_key(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        pass

    def clone(self) -> "_StoreOfAbsentPeers":
        return self
