"""A view of each eager operation, at the level where it launches kernels."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_PLAIN = (Tensor, torch.nn.Parameter)


class LeafOperations(TorchDispatchMode):
    """Hands `run` the operations on plain tensors. Compiled code stays compiled under it."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def run(self, operation: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def looks_inside(self, operation: OpOverload) -> bool:
        """Whether to see the operations that this custom one is made of, in place of itself."""
        return False

    def __torch_dispatch__(
        self,
        operation: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_traced = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        if is_traced or not isinstance(operation, OpOverload):
            return operation(*args, **kwargs)
        if any(kind not in _PLAIN for kind in types):
            return NotImplemented  # A DTensor comes back here with its local shard.
        if _is_composite(operation):  # In inference mode, autograd has not taken it apart.
            with self:
                return operation._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if self.looks_inside(operation) and device_tensors((args, kwargs)):
            with self:
                return operation.redispatch(DispatchKeySet(DispatchKey.CUDA), *args, **kwargs)
        return self.run(operation, args, kwargs)


@cache
def _is_composite(operation: OpOverload) -> bool:
    if operation.namespace == "prim":
        return False
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(operation.name(), DispatchKey.CompositeImplicitAutograd) and not has_kernel(
        operation.name(), DispatchKey.CUDA
    )


def device_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if type(leaf) in _PLAIN and leaf.is_cuda]


def arguments_by_name(
    operation: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    names = (argument.name for argument in operation._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def is_written(argument: torch.Argument) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write
