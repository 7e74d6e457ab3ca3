"""What torch.compile needs from the machine."""

import logging
import os
import shutil
import sysconfig
from functools import cache
from pathlib import Path

import torch
from torch.utils._triton import has_triton

logger = logging.getLogger(__name__)

_MOST_GRAPHS = 32


def missing_build_tool() -> str | None:
    """In words that can follow "torch.compile needs". None if nothing is missing."""
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
    if not any(map(shutil.which, compilers)):
        return f"a C++ compiler ({' or '.join(compilers)}), and there is none"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's C headers (python3-dev), which are not installed"
    return None


@cache
def compiles_for_gpu() -> bool:
    """Whether code can be compiled for the GPU. If a tool is missing, the log says so once."""
    if torch._dynamo.config.disable:  # by TORCH_COMPILE_DISABLE=1
        return False
    missing = missing_build_tool()
    if missing is None and not has_triton():
        missing = "a Triton that supports this GPU, and there is none"
    if missing:
        logger.warning(
            "torch.compile needs %s. Decoding runs uncompiled, and SDPA takes the place of "
            "FlexAttention. Both are slower.",
            missing,
        )
    return missing is None


def allow_many_graphs() -> None:
    """Each kind of layer, pass and mask has a graph, and one too many would run uncompiled."""
    limits = torch._dynamo.config
    limits.recompile_limit = max(limits.recompile_limit, _MOST_GRAPHS)
