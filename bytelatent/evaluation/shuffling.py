"""Makes tasks that shuffle their choices, such as GPQA, ask and score the same documents.

lm-eval processes a task's documents anew at each pass over them: to ask, and again to score. The
passes agree only if `datasets` happens to have cached the first one on disk.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED


def seed_as_lm_eval_does() -> None:
    """`simple_evaluate` sets these seeds before it loads its tasks."""
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    torch.default_generator.manual_seed(DEFAULT_OTHER_SEED)


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """An evaluation must not change what the program around it draws next."""
    of_python, of_numpy, of_torch = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)


def processing_once(task: dict[str, Any]) -> dict[str, Any]:
    """The settings under which a task processes each of its splits once.

    The examples then come from the same documents as the questions, which is how lm-eval keeps
    a question from being its own example.
    """
    changes: dict[str, Any] = {}
    if callable(process := task.get("process_docs")):
        changes["process_docs"] = cache(process)
    fewshot = task.get("fewshot_config")
    if isinstance(fewshot, dict) and callable(own := fewshot.get("process_docs")):
        shared = changes["process_docs"] if own is process else cache(own)
        changes["fewshot_config"] = fewshot | {"process_docs": shared}
    return changes


def pin_documents(task: Any) -> None:
    """The same for a task that is a Python class, or is defined within its group."""
    task.test_docs = cache(task.test_docs)
    task.validation_docs = cache(task.validation_docs)
