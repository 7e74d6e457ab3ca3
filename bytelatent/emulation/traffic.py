"""The bytes that kernels move, other than those of matmuls, attention and NCCL.

Such kernels are bound by memory, so their bytes stand for their time. Each launch is charged what
it must read and write if it reads nothing twice and no cache holds what an earlier one wrote.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

from torch._ops import OpOverload

from bytelatent.emulation.dispatch import (
    LeafOperations,
    arguments_by_name,
    device_tensors,
    is_written,
)
from bytelatent.emulation.events import logging_events, take_events

# The eager matmuls, attention, and inductor's templates, which are one or the other.
_BOUND_BY_FLOPS = re.compile(r"^aten\.(_scaled_|add|badd|b)?mm_?\.|attention|_attn|^triton_tem_")
# These write their first argument without reading it.
_OVERWRITING = ("copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_")


@dataclass
class TokenInfo:
    """By the name of an eager operation or of a Triton kernel."""

    moved: Counter[str] = field(default_factory=Counter)
    calls: Counter[str] = field(default_factory=Counter)
    unattributed: Counter[str] = field(default_factory=Counter)
    """Launches that came from neither, and whose bytes are therefore missing."""
    _is_charging: bool = False

    def charge(self, name: str, call: Callable[[], Any], bytes_of: Callable[[Any], int]) -> Any:
        """Makes the call, and charges it if it has launched anything."""
        if self._is_charging:  # A custom operation is charged for the kernels within it.
            return call()
        self.note_strays()
        self._is_charging = True
        try:
            result = call()
        finally:
            self._is_charging = False
        has_launched = any(event.is_launch for event in take_events())
        if has_launched and not _BOUND_BY_FLOPS.search(name):
            self.moved[name] += bytes_of(result)
            self.calls[name] += 1
        return result

    def note_strays(self) -> None:
        self.unattributed.update(event.name for event in take_events() if event.is_launch)


def measure_traffic(work: Callable[[], object]) -> TokenInfo:
    # Triton is there only beside a CUDA build of torch.
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.runtime.jit import JITFunction

    traffic = TokenInfo()
    run_compiled, run_handwritten = CachingAutotuner.run, JITFunction.run

    def charge_compiled(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(run_compiled, kernel, *args, **kwargs)
        name = kernel.inductor_meta["kernel_name"]
        return traffic.charge(name, call, lambda _: _compiled_bytes(kernel, args))

    def charge_handwritten(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(run_handwritten, kernel, *args, **kwargs)
        return traffic.charge(kernel.__name__, call, lambda _: _bytes_in((args, kwargs)))

    with (
        patch.object(CachingAutotuner, "run", charge_compiled),
        patch.object(JITFunction, "run", charge_handwritten),
        logging_events(),
        _ChargingEagerOperations(traffic),
    ):
        work()
    traffic.note_strays()
    return traffic


class _ChargingEagerOperations(LeafOperations):
    def __init__(self, traffic: TokenInfo) -> None:
        super().__init__()
        self._traffic = traffic

    def looks_inside(self, operation: OpOverload) -> bool:
        """FSDP's operations are handed whole buffers, of which they copy only a part."""
        return operation.namespace == "fsdp"

    def run(self, operation: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        call = partial(operation, *args, **kwargs)
        bytes_of = partial(_eager_bytes, operation, arguments_by_name(operation, args, kwargs))
        return self._traffic.charge(str(operation), call, bytes_of)


def _eager_bytes(operation: OpOverload, arguments: Mapping[str, Any], result: Any) -> int:
    name, schema = operation.overloadpacket.__name__, operation._schema
    if name == "embedding":  # It reads only the rows that it picks.
        return 2 * _bytes_in(result)
    if name.endswith("_like") or name.startswith("new_"):  # They read only a shape.
        return _bytes_in(result)

    total = 0
    for argument in schema.arguments:
        is_only_written = argument.is_out or argument.name == "out" or name in _OVERWRITING
        is_read_and_written = is_written(argument) and not is_only_written
        if name.startswith("_fused_adam") and argument.name == "grads":
            # It writes the gradients back only if it has scaled them.
            is_read_and_written = arguments.get("grad_scale") is not None
        total += (1 + is_read_and_written) * _bytes_in(arguments.get(argument.name))

    results = result if len(schema.returns) > 1 else [result]
    pairs = zip(results, schema.returns, strict=False)
    return total + _bytes_in([each for each, returned in pairs if returned.alias_info is None])


def _compiled_bytes(kernel: Any, args: Sequence[Any]) -> int:
    """Each load or store in the kernel's source touches one item for each point of its range.
    Together, a tensor's loads touch no more than all of it, and so do its stores."""
    arguments = dict(zip(kernel.fn.arg_names, args, strict=False))
    extents = [extent for name, extent in arguments.items() if name.endswith("numel")]
    points = math.prod(extents) if extents else math.inf

    total = 0
    for name, value in arguments.items():
        for tensor in device_tensors(value):
            for verb in ("load", "store"):
                if accesses := len(
                    re.findall(rf"tl\.({verb}|atomic_\w+)\({name}\b", kernel.fn.src)
                ):
                    total += int(min(_bytes_in(tensor), accesses * points * tensor.itemsize))
    return total


def _bytes_in(tree: Any) -> int:
    """Of the device's tensors in it. A broadcast dimension takes no room."""
    total = 0
    for tensor in device_tensors(tree):
        sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        total += min(math.prod(sizes) * tensor.itemsize, tensor.untyped_storage().nbytes())
    return total
