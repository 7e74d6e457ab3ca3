"""Hands the recurrent mixers flash-linear-attention's kernels, where those give our results."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bytelatent.core.precision import DTYPES
from bytelatent.models.decoder import Decoder
from bytelatent.models.ops import fla_scans
from bytelatent.models.ops.kernel_trial import find_fault
from bytelatent.parallel.config import DistributedConfig
from bytelatent.parallel.world import World
from bytelatent.system.host import import_quietly

logger = logging.getLogger(__name__)

Scan = Callable[..., tuple[Tensor, Any]]
_ROWS, _LENGTH, _SECOND_DOCUMENT = 2, 256, 100


def use_fla_kernels(model: Decoder, config: DistributedConfig, world: World) -> bool:
    """Collective. Returns whether any block now has one, around which its graph must break."""
    if not model.config.mixer_options or config.deterministic:  # Its kernels tune themselves.
        return False
    mixers: list[Any] = [each for each in model.modules() if hasattr(each, "training_scan")]
    dtype = DTYPES[config.precision_on("cuda")]
    one_of_each = {type(mixer).__name__: mixer for mixer in mixers}
    is_installed = import_quietly("fla")
    mine = {
        name: fault_of(mixer, dtype, world.device) if is_installed else "it is not installed"
        for name, mixer in one_of_each.items()
    }
    faults = {name: fault for each in world.gather(mine) for name, fault in each.items() if fault}
    level = logging.WARNING if is_installed else logging.INFO
    for name, fault in faults.items():
        logger.log(level, "%s trains without flash-linear-attention: %s.", name, fault)
    suited = [mixer for mixer in mixers if type(mixer).__name__ not in faults]
    for mixer in suited:
        mixer.training_scan = _counterpart(mixer.training_scan)
    return bool(suited)


def fault_of(mixer: Any, dtype: torch.dtype, device: torch.device) -> str | None:
    """Compares outputs and gradients at the mixer's own widths, on rows of two documents."""
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(_ROWS, _LENGTH, *shape, generator=generator, device=device)

    inputs = [each.requires_grad_() for each in mixer.inputs_of_scan(random, dtype)]
    starts = torch.arange(_LENGTH, device=device).expand(_ROWS, -1) % _SECOND_DOCUMENT == 0

    def output_and_gradients(scan: Scan) -> Sequence[Tensor]:
        output, _ = scan(*inputs, starts)
        gradients = torch.autograd.grad(output.float().sin().sum(), inputs)
        # Triton multiplies fp32 in TF32, so all is held to the tolerance of bf16.
        return [each.detach().bfloat16() for each in (output, *gradients)]

    theirs, ours = _counterpart(mixer.training_scan), mixer.training_scan
    return find_fault(
        partial(output_and_gradients, theirs), partial(output_and_gradients, ours), is_timed=False
    )


def _counterpart(scan: Scan) -> Scan:
    return getattr(fla_scans, scan.__name__)
