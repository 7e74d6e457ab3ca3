"""Every schedule takes steps over NCCL, without a wait and with no transfer left unbatched."""

import pytest
import torch.distributed as dist

from tests.emulated.training import small_trainer

pytestmark = pytest.mark.emulated

SCHEDULES = ["gpipe", "1f1b", "interleaved_1f1b", "zero_bubble", "zero_bubble_v", "dual_pipe_v"]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_schedule_never_waits_even_when_it_is_rebuilt(schedule, rank, gpu, tmp_path, monkeypatch):
    gpu.join(ranks=2, rank=rank)
    (tmp_path / "logs").mkdir()  # which rank 0 would do
    batched, start_batch = [], dist.batch_isend_irecv
    monkeypatch.setattr(dist, "batch_isend_irecv", lambda x: batched.extend(x) or start_batch(x))
    settings = f"pp_size=2 pp_schedule={schedule} data.batch_size=1 data.global_batch_size=4"
    with small_trainer(tmp_path, f"{settings} model.weight_tying=true") as trainer:
        trainer.step()
        trainer._loop.executor._schedules.clear()  # as when a batch has another length
        batched.clear()
        with gpu.watch() as seen:
            trainer._loop.update()
    transfers = [each for each in seen.collectives if each.name in ("send", "recv")]
    assert seen.host_syncs == 0
    assert len(transfers) == len(batched) >= 8
    assert len({each.group for each in batched}) == 2
