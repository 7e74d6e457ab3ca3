"""Host buffers waste little pinned memory, and do without it if they must."""

import random
from itertools import pairwise

import pytest
import torch

from bytelatent.system import host_memory

MIB = 2**20


@pytest.mark.parametrize(
    "sizes",
    [
        [33 * MIB] * 100,  # each of which would be rounded to 64 MiB
        [1050 * MIB] * 6 + [46 * MIB] * 225 + [8192] * 150 + [4] * 230 + [0],
        random.Random(0).choices(range(1, 500 * MIB), k=300),
    ],
)
def test_slabs_are_powers_of_two_that_hold_each_buffer_once_with_little_to_spare(sizes):
    slabs = host_memory.pack_into_slabs(sizes)
    assert sorted(index for _, offsets in slabs for index in offsets) == list(range(len(sizes)))
    for slab_size, offsets in slabs:
        assert slab_size.bit_count() == 1
        spans = sorted((at, at + sizes[index]) for index, at in offsets.items())
        assert all(start % 64 == 0 and end <= slab_size for start, end in spans)
        assert all(earlier[1] <= later[0] for earlier, later in pairwise(spans))
    assert sum(slab_size for slab_size, _ in slabs) < 1.05 * sum(sizes)


def test_a_host_that_refuses_to_pin_gets_pageable_buffers_and_one_warning(monkeypatch):
    empty, warnings = torch.empty, []

    def refusing(*size, pin_memory=False, **options):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return empty(*size, **options)

    monkeypatch.setattr(torch, "empty", refusing)
    monkeypatch.setattr(host_memory.logger, "warning", warnings.append)
    host_memory._warn_of_pageable_memory.cache_clear()
    buffers = host_memory.host_buffers([1000, 0, 70, 600], torch.device("cuda"))
    assert [len(buffer) for buffer in buffers] == [1000, 0, 70, 600]
    assert len(warnings) == 1 and "refuses to pin" in warnings[0]
