"""A pipeline's transfers wait for no other link, and cannot deadlock where NCCL blocks."""

import warnings
from collections import Counter
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import bytelatent as bl
from bytelatent.parallel.layout import Layout
from bytelatent.parallel.links import assign_groups
from bytelatent.parallel.mesh import Mesh
from bytelatent.parallel.world import World
from tests.helpers import on_ranks
from tests.parallel.layouts import config_of

SCHEDULES = ["gpipe", "1f1b", "interleaved_1f1b", "zero_bubble", "zero_bubble_v", "dual_pipe_v"]


@pytest.mark.parametrize("ranks", [2, 3, 4, 5, 8, 12, 63])
def test_no_rank_has_two_links_in_one_group(ranks):
    numbers = assign_groups(ranks)
    assert numbers.keys() == {(r, (r + step) % ranks) for r in range(ranks) for step in (1, -1)}
    uses = Counter((rank, number) for link, number in numbers.items() for rank in link)
    assert max(uses.values()) == 1
    assert len(set(numbers.values())) <= 6


def record_transfers(configs):
    """For each config: this rank's transfers in the order of their start, and a batch's scores."""
    transfers, start_batch = [], dist.batch_isend_irecv

    def recording(batch):
        for each in batch:
            link = (dist.get_rank(), each.peer)[:: 1 if each.op is dist.isend else -1]
            transfers.append((link, each.group.group_name, each.tensor.numel()))
        return start_batch(batch)

    dist.batch_isend_irecv = recording
    found = []
    for config in configs:
        with bl.Trainer(config) as trainer:
            scores = scores_of_first_batches(trainer)
            trainer.step()
        found.append((transfers.copy(), scores))
        transfers.clear()
    return found


def scores_of_first_batches(trainer):
    loop = trainer._loop
    return loop.executor.score(loop.source.next_update(), lambda batch, head, hidden: hidden)


def stuck_transfers(queues):
    """Replays the worst case: a rank starts a transfer only once its previous one has arrived."""
    while True:
        ready = [q[0] for q in queues if q and all(queues[r][:1] == q[:1] for r in q[0][0])]
        if not ready:
            return [queue[0] for queue in queues if queue]
        for rank in ready[0][0]:
            queues[rank].pop(0)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_every_schedule_keeps_its_links_apart_and_cannot_deadlock(ranks, tmp_path):
    rows = "data.batch_size=1 data.global_batch_size=6 data.seq_len=16"
    configs = [
        config_of(tmp_path / name, "tied_llama", f"pp_size={ranks} pp_schedule={name} {rows}")
        for name in SCHEDULES
    ]
    with bl.Trainer(config_of(tmp_path / "alone", "tied_llama", rows)) as trainer:
        expected_scores = scores_of_first_batches(trainer)
    by_rank = on_ranks(ranks, record_transfers, configs)
    for name, outcomes in zip(SCHEDULES, zip(*by_rank, strict=True), strict=True):
        for transfers, scores in outcomes:
            links = {link for link, _, _ in transfers}
            assert len({group for _, group, _ in transfers}) == len(links) >= 2, name
            assert len(transfers) >= 3 * 6, name  # scores, activations and gradients
            torch.testing.assert_close(scores, expected_scores)
        assert stuck_transfers([transfers for transfers, _ in outcomes]) == [], name


def timeouts_of_groups():
    mesh = Mesh(World.join(timeout_minutes=7).laid_out(Layout(pipeline=2)))
    with warnings.catch_warnings(action="error"):
        groups = [mesh.pipeline, mesh.pipeline_copy(0), mesh.tensor.get_group()]
    return {group._get_backend(torch.device("cpu")).options._timeout for group in groups}


def test_every_group_gets_the_runs_timeout_without_a_warning():
    assert on_ranks(2, timeouts_of_groups) == [{timedelta(minutes=7)}] * 2
