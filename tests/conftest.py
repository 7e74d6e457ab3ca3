import os

# Two test processes and their ranks share two cores. Set before torch is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["MPLBACKEND"] = "agg"
os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}

import gc
import signal
from pathlib import Path

import pytest
import torch

import bytelatent as bl
from bytelatent.core.built_ins import CALLBACKS, OBJECTIVES, OPTIMIZERS, PARTS
from bytelatent.system.gpus import is_emulated
from tests.helpers import debug_config


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("emulated") and not is_emulated():
        pytest.skip("runs under scripts/test_emulated")
    # Never on a cluster that other people use.
    if item.get_closest_marker("slurm") and "BYTELATENT_SLURM_LAB" not in os.environ:
        pytest.skip("runs under scripts/slurm_lab")


def pytest_configure(config):
    # A shell's background jobs ignore Ctrl-C, and the commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The other tests check CPU arithmetic, on more ranks than a machine may have GPUs.
    if config.option.markexpr != "gpu" and not is_emulated():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        gc.set_threshold(20_000)  # Hydra makes so many objects that the default costs seconds.


def pytest_collection_finish():
    # Each full collection would walk through all of torch and transformers again.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def cache_of_this_test_run(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    shared_by_workers = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["BYTELATENT_CACHE"] = str(shared_by_workers / "cache")


@pytest.fixture(autouse=True)
def without_earlier_tests_plugins():
    registries = (CALLBACKS, OBJECTIVES, OPTIMIZERS, PARTS)
    before = [dict(registry.own) for registry in registries]
    yield
    for registry, own in zip(registries, before, strict=True):
        registry.own = own


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """`debug`, unbroken, in one process. Tests that change it work on a copy."""
    return bl.Trainer(debug_config(tmp_path_factory.mktemp("finished"))).fit()


@pytest.fixture(scope="session")
def public_data():
    if "BYTELATENT_TEST_DATA" not in os.environ:
        pytest.skip("BYTELATENT_TEST_DATA does not name the folder of public data sets")
    return Path(os.environ["BYTELATENT_TEST_DATA"])
