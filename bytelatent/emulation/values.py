"""Values for the emulated GPU, whose kernels leave their outputs as they find them.

Some of the host's code is steered by what the device has computed: by a chosen token, or by how
many tokens go to each expert. Device memory is host memory here, so after CUDA's host code has
checked an eager operation and allocated its result, the CPU's kernel can fill that in.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map

from bytelatent.emulation.dispatch import (
    LeafOperations,
    arguments_by_name,
    device_tensors,
    is_written,
)

_CPU = torch.device("cpu")
_LARGEST_TENSOR = 2**22  # items. The larger ones are weights and activations, which steer nothing.
# Without `floats`, larger ones than this are left alone, so their pages take no real memory.
_LARGEST_ZEROED_FLOATS = 2**16

# These only allocate, or read what is there.
_COMPUTE_NOTHING = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"),
    *("set_", "resize_", "record_stream", "is_pinned", "_pin_memory", "_local_scalar_dense"),
}
# The size of their result depends on values, so CUDA's host code cannot run them here.
_SIZED_BY_VALUES = {"nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive"}


class ComputingOnTheHost(LeafOperations):
    """Computes the small eager operations on integers and booleans. Their small results in
    floating point are zeros, or with `floats` are computed too, as far as the CPU has kernels."""

    def __init__(self, floats: bool = False) -> None:
        super().__init__()
        self._floats = floats

    def looks_inside(self, operation: OpOverload) -> bool:
        return self._floats and operation.namespace in ("fsdp", "bytelatent")

    def run(self, operation: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = operation.overloadpacket.__name__
        is_view = operation.is_view or torch.Tag.inplace_view in operation.tags
        if operation.namespace != "aten" or is_view or name in _COMPUTE_NOTHING:
            return operation(*args, **kwargs)
        if name == "zero_" and args[0].numel() > _LARGEST_TENSOR and args[0].is_pinned():
            return args[0]  # Offloaded moments steer nothing, and may outgrow this machine.
        arguments = arguments_by_name(operation, args, kwargs)
        inputs = device_tensors(arguments)
        if inputs and _is_sized_by_values(name, arguments):
            values = operation(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
            # The copy waits for the device, as the real operation does.
            return tree_map(lambda value: value.to(inputs[0].device), values)

        schema = operation._schema
        written = device_tensors([arguments.get(a.name) for a in schema.arguments if is_written(a)])
        if written:
            return self._run_in_place(operation, args, kwargs, written)
        result = operation(*args, **kwargs)
        if outputs := device_tensors(result):
            values = None
            if self._computes(inputs, outputs):
                values = _try_on_host(operation, args, kwargs)
            if values is not None or not name.endswith(("clone", "_to_copy")):
                self._fill(result, values)
        return result

    def _run_in_place(
        self,
        operation: OpOverload,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        written: list[Tensor],
    ) -> Any:
        if not self._computes(device_tensors((args, kwargs)), written):
            return operation(*args, **kwargs)
        # The stub does carry out copies and memsets, which must not take effect twice.
        views = [_on_host(tensor) for tensor in written]
        before = [view.clone() for view in views]
        result = operation(*args, **kwargs)
        for view, old in zip(views, before, strict=True):
            if view.shape == old.shape:
                view.copy_(old)
        _try_on_host(operation, args, kwargs)
        return result

    def _computes(self, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        are_small = all(map(self._is_small, (*inputs, *outputs)))
        return are_small and (self._floats or not all(map(Tensor.is_floating_point, outputs)))

    def _is_small(self, tensor: Tensor) -> bool:
        if tensor.is_floating_point() and not self._floats:
            return tensor.numel() <= _LARGEST_ZEROED_FLOATS
        return tensor.numel() <= _LARGEST_TENSOR

    def _fill(self, result: Any, values: Any) -> None:
        """With zeros where there are no values, or it would hold what its memory held before."""
        outputs = tree_leaves(result)
        found = [None] * len(outputs) if values is None else tree_leaves(values)
        for output, value in zip(outputs, found, strict=True):
            if device_tensors(output) and self._is_small(output):
                if value is not None and value.shape == output.shape:
                    _on_host(output).copy_(value)
                else:
                    _on_host(output).zero_()


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Gives a tensor of the device these values, without a launch or a wait that would count."""
    _on_host(tensor).copy_(values)


def _is_sized_by_values(name: str, arguments: Mapping[str, Any]) -> bool:
    if name == "repeat_interleave":
        return arguments.get("output_size") is None
    if name == "index":
        return any(index.dtype == torch.bool for index in device_tensors(arguments["indices"]))
    return name in _SIZED_BY_VALUES


def _on_host(value: Any) -> Any:
    """A tensor of the device as a CPU tensor over the same memory."""
    if isinstance(value, torch.device):
        return _CPU
    if isinstance(value, torch.Generator):
        return None
    if not (isinstance(value, Tensor) and value.is_cuda):
        return value
    storage = value.untyped_storage()
    if not (value.numel() and storage.nbytes()):
        return torch.empty(value.shape, dtype=value.dtype)
    shared = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), _CPU, storage.nbytes()
    )
    view = torch.empty(0, dtype=value.dtype)
    return view.set_(shared, value.storage_offset(), value.shape, value.stride())


def _try_on_host(operation: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """None if the CPU has no such kernel, or if an index that nothing computed is out of range."""
    try:
        return operation(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
    except (RuntimeError, IndexError):
        return None
