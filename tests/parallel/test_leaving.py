"""A rank that has done its work exits with status 0."""

import os
import subprocess
import sys

import pytest

from bytelatent.system.ranks import variables_of_local_rank
from tests.helpers import ROOT

# On a busy machine, gloo's thread may free the last tensor late. Here that is made to take long.
RANK = """
import threading, time, weakref
import torch
from bytelatent.parallel.world import World

def free_slowly():
    assert threading.current_thread() is not threading.main_thread()
    is_freeing.set()
    end = time.monotonic() + 1
    while time.monotonic() < end:
        pass
    print("freed")

world, tensor, is_freeing = World.join(), torch.ones(1), threading.Event()
if world.is_main:
    watcher = weakref.ref(tensor, lambda _: free_slowly())
    torch.distributed.all_reduce(tensor, group=world.host_group, async_op=True)
    del tensor
    torch.distributed.barrier()
    assert is_freeing.wait(60)
else:
    torch.distributed.barrier()
    torch.distributed.all_reduce(tensor, group=world.host_group)
"""


@pytest.mark.slow
def test_a_rank_waits_for_gloo_to_free_its_last_tensor(tmp_path):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK],
            cwd=ROOT,
            env=os.environ | variables_of_local_rank(rank, 2, str(tmp_path / "meeting")),
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    assert [rank.communicate(timeout=120)[0] for rank in ranks] == ["freed\n", ""]
    assert [rank.returncode for rank in ranks] == [0, 0]
