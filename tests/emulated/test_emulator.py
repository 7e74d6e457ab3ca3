"""The emulator's own counts, against work whose cost is known by hand."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from bytelatent.emulation.counts import count_update
from bytelatent.emulation.traffic import measure_traffic

pytestmark = pytest.mark.emulated


def on_gpu(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def test_an_update_is_counted_as_by_hand(gpu):
    gpu.join(ranks=4)
    x, weight, gathered = on_gpu(512, 256), on_gpu(1024, 256), on_gpu(4 * 512, 1024)

    def update():
        y = F.linear(x, weight).relu()
        dist.all_gather_into_tensor(gathered, y)
        y[0, 0].item()

    update()
    held = torch.cuda.memory_allocated()
    counts = count_update(update)
    y_bytes = 512 * 1024 * 2
    assert counts.matmul_flops == 2 * 512 * 256 * 1024
    assert counts.other_bytes == 2 * y_bytes + 2  # relu reads and writes, and one item is fetched
    assert counts.launches == 3
    assert counts.collective_bytes == 4 * y_bytes
    assert counts.peak_bytes == held + 2 * y_bytes
    assert counts.host_syncs == 1
    assert [site.rpartition(":")[0] for site in counts.sync_sites] == [__file__]


def test_a_compiled_kernel_is_charged_once_for_each_tensor(gpu):
    x, y = on_gpu(2048, 1024), on_gpu(2048, 1024, dtype=torch.float32)
    fused = torch.compile(lambda x, y: (x.sin() + x) * y)
    with gpu.watch() as first:
        fused(x, y)
    with gpu.watch() as second:
        fused(x, y)
    traffic = measure_traffic(lambda: fused(x, y))
    assert (first.compilations, second.compilations, second.launches) == (1, 0, 1)
    assert traffic.moved.total() == x.nbytes + 2 * y.nbytes
    assert not traffic.unattributed


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        (SDPBackend.CUDNN_ATTENTION, "cudnn"),
        (SDPBackend.FLASH_ATTENTION, "flash"),
        (SDPBackend.EFFICIENT_ATTENTION, "efficient"),
        (SDPBackend.MATH, "math"),
    ],
)
def test_each_attention_kernel_is_told_from_the_others(backend, name, gpu):
    with gpu.watch() as seen, sdpa_kernel(backend):
        F.scaled_dot_product_attention(*[on_gpu(2, 4, 136, 64)] * 3, is_causal=True)
    assert list(seen.attention) == [name]
    assert seen.cudnn_plans == (name == "cudnn")


def test_the_math_kernel_is_found_in_compiled_code_too(gpu):
    with gpu.watch() as seen, sdpa_kernel(SDPBackend.MATH):
        torch.compile(F.scaled_dot_product_attention)(*[on_gpu(2, 4, 128, 64)] * 3)
    assert list(seen.attention) == ["math"]


def test_an_unaligned_matmul_is_marked(gpu):
    with gpu.watch() as seen:
        F.linear(on_gpu(64, 64), on_gpu(257, 64))
        F.linear(on_gpu(64, 64), on_gpu(264, 64))
    assert [matmul.name.endswith("unaligned") for matmul in seen.matmuls] == [True, False]


def test_memory_runs_out_where_the_cards_would(gpu):
    kept = on_gpu(70 * 2**30, dtype=torch.uint8)
    with pytest.raises(torch.OutOfMemoryError):
        on_gpu(10 * 2**30, dtype=torch.uint8)
    del kept
    torch.cuda.empty_cache()


def test_the_host_computes_what_steers_it(gpu):
    ids = torch.tensor([3, 1, 2, 1]).cuda()
    with gpu.computing(floats=False):
        assert ids.sort().values.cumsum(0).tolist() == [1, 2, 4, 7]
        assert (ids == 1).nonzero().flatten().tolist() == [1, 3]
        assert ids.clone().add_(1)[ids > 1].tolist() == [4, 3]
        assert ids.float().exp().tolist() == [0, 0, 0, 0]
    with gpu.computing(), torch.inference_mode():
        assert F.linear(ids.float(), ids.float()[None]).item() == 15


def test_absent_peers_mirror_any_rank(gpu):
    gpu.join(ranks=4, rank=2)
    mine, everyones = torch.tensor([5, 6]).cuda(), on_gpu(8, dtype=torch.int64)
    dist.all_gather_into_tensor(everyones, mine)
    assert everyones.tolist() == [5, 6] * 4
    returned = torch.empty_like(mine)
    dist.all_to_all_single(returned, mine, [1, 0, 0, 1], [1, 0, 0, 1])
    assert returned.tolist() == [5, 6]
