"""The makers' figures for common GPUs."""

import os
import re
from typing import NamedTuple

# Names the card that `bytelatent.emulation` poses as, in a process that runs on it.
EMULATED_GPU = "BYTELATENT_EMULATED_GPU"


class Gpu(NamedTuple):
    memory_gib: float
    teraflops: float
    """Dense, in bf16."""
    link_gb: float
    """GB/s each way to another GPU of its node."""
    network_gb: float
    """The same to another node, with the usual one adapter for each GPU."""
    chip: str = "H100"
    """What the emulated GPU poses as."""


# A device is the first of these whose words are all in its name.
GPUS = {
    "H100-PCIe": Gpu(79, 756, 64, 25),
    "H100-NVL": Gpu(93, 835, 64, 25),
    "H100": Gpu(79, 989, 450, 50),
    "H200": Gpu(139, 989, 450, 50),
    "A100-40GB": Gpu(39, 312, 300, 25, chip="A100"),
    "A100": Gpu(79, 312, 300, 25, chip="A100"),
}


def gpu_named(device_name: str) -> Gpu | None:
    words = set(re.split(r"[\s_-]", device_name.lower()))
    fitting = (key for key in GPUS if words.issuperset(key.lower().split("-")))
    return GPUS.get(next(fitting, ""))


def is_emulated() -> bool:
    """Whether this process's GPU is the emulated one, which gives neither values nor timings."""
    return EMULATED_GPU in os.environ
