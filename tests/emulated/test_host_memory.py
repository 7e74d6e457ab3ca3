"""Offloading overlaps computing without a race, and checkpoints leave through pinned memory."""

from collections import Counter

import pytest
import torch
from torch.distributed.tensor import DTensor

from bytelatent.checkpoint.staging import Staging
from bytelatent.core.shards import local_shard
from bytelatent.optim import moments
from bytelatent.system import host_memory
from tests.emulated.races import detecting_races
from tests.emulated.training import small_trainer, watch_steady_update

pytestmark = pytest.mark.emulated

OFFLOADS = [
    "offload_activations=true model.n_layers=4",
    "offload_activations=true full_activation_checkpointing=true model.n_layers=4",
    "offload_optimizer=true",
    "offload_optimizer=true optim.name=muon optim.moments_dtype=bf16",
]


def races_of_two_updates(folder, settings, monkeypatch):
    monkeypatch.setattr(moments, "_WEIGHTS_IN_A_BUCKET", 20_000)
    with small_trainer(folder, settings) as trainer, detecting_races() as detector:
        trainer.step()
        trainer._loop.update()
    return detector


@pytest.mark.parametrize("settings", OFFLOADS)
def test_copies_overlap_computing_and_race_with_nothing(settings, gpu, tmp_path, monkeypatch):
    detector = races_of_two_updates(tmp_path, settings, monkeypatch)
    assert detector.races == []
    assert len(detector.accesses) == 3  # the default stream, and one for each direction
    assert detector.overlapped >= 8


@pytest.mark.parametrize("settings", OFFLOADS[::2])
def test_the_detector_notices_a_missing_wait(settings, gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory.Transfer, "wait", lambda transfer: None)
    assert races_of_two_updates(tmp_path, settings, monkeypatch).races


def test_offloading_neither_waits_nor_pins_in_a_steady_update(gpu, tmp_path):
    gpu.join(ranks=2)
    settings = "offload_activations=true offload_optimizer=true data.global_batch_size=4"
    seen = watch_steady_update(gpu, tmp_path, settings)
    assert (seen.host_syncs, seen.of_kind("pin")) == (0, [])
    assert not any("to pageable" in copy.name for copy in seen.of_kind("copy"))


def test_offloaded_activations_take_the_same_memory_at_any_depth(gpu, tmp_path):
    def growth_in_an_update(layers, is_offloaded):
        settings = f"model.n_layers={layers} offload_activations={is_offloaded} data.seq_len=1024"
        with small_trainer(tmp_path / f"{layers}{is_offloaded}", settings) as trainer:
            trainer.step()
            torch.cuda.reset_peak_memory_stats()
            trainer._loop.update()
            return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    one_block = (growth_in_an_update(8, False) - growth_in_an_update(4, False)) / 4
    assert growth_in_an_update(8, True) - growth_in_an_update(4, True) < one_block / 10


def test_a_checkpoint_is_staged_in_reused_pinned_memory_with_one_wait(gpu, tmp_path):
    gpu.join(ranks=2)
    staging = Staging()
    with small_trainer(tmp_path, "data.global_batch_size=4") as trainer:
        tensors = trainer._loop.tensors()
        staging.copy(tensors)
        for number, tensor in enumerate(tensors.values()):
            local_shard(tensor).copy_(torch.full(local_shard(tensor).shape, number))
        with gpu.watch() as seen:
            copies = staging.copy(tensors)
    assert Counter(event.name for event in seen.events if event.kind != "sync") == {
        "device to pinned": len(tensors)
    }
    assert seen.host_syncs == 1
    for number, (name, tensor) in enumerate(tensors.items()):
        copy, shard = copies[name], local_shard(copies[name])
        assert (type(copy), copy.shape, copy.dtype) == (type(tensor), tensor.shape, tensor.dtype)
        assert not isinstance(copy, DTensor) or copy.placements == tensor.placements
        assert shard.is_cpu and (shard == number).all()
        assert shard.untyped_storage().nbytes() == shard.nbytes


def test_a_run_with_offloaded_moments_saves_and_resumes(gpu, tmp_path):
    def marked(trainer):
        tensors = trainer._loop.tensors()
        return tensors["model.norm.weight"], tensors["optimizer.norm.weight.exp_avg_sq"]

    settings = "offload_optimizer=true checkpoint.dump.every=1"
    with gpu.computing(), small_trainer(tmp_path, settings) as trainer:
        trainer.step()
        saved = [tensor.cpu().clone() for tensor in marked(trainer)]
    with small_trainer(tmp_path, settings) as trainer:
        assert trainer._loop.step == 1 and saved[0].any()
        torch.testing.assert_close([t.cpu() for t in marked(trainer)], saved, equal_nan=True)
