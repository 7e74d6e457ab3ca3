"""Stores the state of any torch optimizer as plain tensors, which every layout can read.

Each parameter gets a tensor `structure`: the bytes of JSON that describes its state, has its
Python numbers, and names its tensors. So nothing is pickled.
"""

import json
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bytelatent.core.errors import UserError
from bytelatent.core.protocols import StoredTensors
from bytelatent.core.shards import local_shard, with_local_shard


def pack(name: str, state: Any, parameter: Tensor) -> dict[str, Tensor]:
    """Tensors with the shape of this rank's part of `parameter` are stored as sharded like it."""
    tensors = {}
    shard_shape = local_shard(parameter).shape

    def describe(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            is_sharded = value.shape == shard_shape
            tensor = value.detach().contiguous()
            tensors[path] = with_local_shard(parameter, tensor) if is_sharded else tensor
            shape = None if is_sharded else list(value.shape)
            dtype = str(value.dtype).removeprefix("torch.")
            # torch's own optimizers count their steps on the host.
            is_on_host = value.is_cpu and value.ndim == 0
            return {"tensor": path, "shape": shape, "dtype": dtype, "is_on_host": is_on_host}
        if isinstance(value, Mapping):
            return {"dict": [[key, describe(value[key], f"{path}.{key}")] for key in value]}
        if isinstance(value, list | tuple | deque):
            items = [describe(item, f"{path}.{number}") for number, item in enumerate(value)]
            if isinstance(value, deque):
                return {"deque": items, "maxlen": value.maxlen}
            return {"list" if isinstance(value, list) else "tuple": items}
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise UserError(
            f"The optimizer's state {path} is a {type(value).__name__}, which a checkpoint cannot "
            "hold. Keep tensors, numbers and text there, in any lists and dictionaries."
        )

    structure = json.dumps(describe(state, name)).encode()
    tensors[f"{name}.structure"] = torch.frombuffer(bytearray(structure), dtype=torch.uint8)
    return tensors


def unpack(stored: StoredTensors, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
    """The state of each of these parameters, as `pack` was given it."""
    structures = {
        name: torch.empty(stored.shape_of(f"{name}.structure"), dtype=torch.uint8)
        for name in parameters
    }
    stored.fill({f"{name}.structure": tensor for name, tensor in structures.items()})
    tensors = {}

    def rebuild(entry: Any, parameter: Tensor) -> Any:
        if not isinstance(entry, dict):
            return entry
        if "dict" in entry:
            return {key: rebuild(inner, parameter) for key, inner in entry["dict"]}
        if "list" in entry:
            return [rebuild(item, parameter) for item in entry["list"]]
        if "tuple" in entry:
            return tuple(rebuild(item, parameter) for item in entry["tuple"])
        if "deque" in entry:
            return deque((rebuild(item, parameter) for item in entry["deque"]), entry["maxlen"])
        is_sharded = entry["shape"] is None
        tensor = torch.empty(
            local_shard(parameter).shape if is_sharded else entry["shape"],
            dtype=getattr(torch, entry["dtype"]),
            device="cpu" if entry["is_on_host"] else parameter.device,
        )
        tensors[entry["tensor"]] = with_local_shard(parameter, tensor) if is_sharded else tensor
        return tensor

    states = {
        name: rebuild(json.loads(structures[name].numpy().tobytes()), parameter)
        for name, parameter in parameters.items()
    }
    stored.fill(tensors)
    return states
