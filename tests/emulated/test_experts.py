"""Experts and NF4 leave the routing on the device."""

import os
import subprocess
import sys

import pytest

from tests.emulated.training import watch_steady_update
from tests.helpers import ROOT

pytestmark = pytest.mark.emulated

EXPERTS = "model.moe.n_experts=4"
LORA = "lora.rank=4 lora.targets=[experts,query]"


@pytest.mark.parametrize(
    "settings",
    [
        "",
        "model.moe.expert_dim=13",
        "model_dtype=fp32",
        "model.routing.capacity_factor=1.1 model.moe.selection_bias=true model.routing.bias_rate=1",
        LORA,
        f"{LORA} lora.quantize=nf4 lora.block_size=32",
    ],
)
def test_a_steady_update_never_waits(settings, gpu, tmp_path):
    seen = watch_steady_update(gpu, tmp_path, f"{EXPERTS} {settings}")
    assert (seen.host_syncs, seen.sync_sites) == (0, {})


def test_split_experts_wait_once_in_each_layer(gpu, tmp_path):
    gpu.join(ranks=2)
    with gpu.computing(floats=False):
        seen = watch_steady_update(gpu, tmp_path, f"{EXPERTS} ep_size=2 data.global_batch_size=4")
    assert seen.host_syncs == 2


INTERPRETED = """
from bytelatent.models.ops.grouped_triton import linear, outer
from tests.models.test_grouped import assert_right_products

assert_right_products(linear, outer, 13, 5, ends=[0, 5, 5, 40], rows=60)
assert_right_products(linear, outer, 40, 130, ends=[129, 130, 140], rows=140)
assert_right_products(linear, outer, 130, 16, ends=[256], rows=400)
assert_right_products(linear, outer, 1, 1, ends=[0, 0], rows=3)
"""


def test_the_triton_kernels_give_the_values_of_one_matmul_for_each_row():
    """Triton chooses its interpreter when it is imported, so this takes a process of its own."""
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    command = [sys.executable, "-c", INTERPRETED]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
