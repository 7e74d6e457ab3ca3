"""A checkpoint's tensors, in torch's distributed format, which any layout can read."""

import pickle
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from bytelatent.checkpoint.store import RUNNING_AVERAGE, Checkpoint
from bytelatent.core.errors import UserError

_METADATA_GLOBALS = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


@dataclass(frozen=True)
class CheckpointTensors:
    """Those whose names begin with `prefix`, which is left out of the names here."""

    checkpoint: Checkpoint
    prefix: str = ""

    def under(self, group: str) -> "CheckpointTensors":
        return CheckpointTensors(self.checkpoint, f"{self.prefix}{group}.")

    def __contains__(self, name: str) -> bool:
        return isinstance(self._entries.get(self.prefix + name), TensorStorageMetadata)

    def names(self) -> list[str]:
        stored = (name for name in self._entries if name.startswith(self.prefix))
        return [name.removeprefix(self.prefix) for name in stored]

    def shape_of(self, name: str) -> Sequence[int]:
        if name not in self:
            raise self.checkpoint.damaged(f"it has no tensor {self.prefix}{name}")
        return self._entries[self.prefix + name].size

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        if tensors:
            read_tensors({self.prefix + name: tensors[name] for name in tensors}, self.checkpoint)

    @cached_property
    def _entries(self) -> Mapping[str, Any]:
        return _SafeReader(self.checkpoint.path).read_metadata().state_dict_metadata


def write_tensors(
    tensors: dict[str, Tensor], folder: Path, group: dist.ProcessGroup | None
) -> None:
    """Collective. On rank 0 it returns only once every rank's shards are on the disk."""
    _allow_single_process()
    # The tensors are on the host already, so the writer must not open a CUDA stream.
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    try:
        dcp.save(tensors, storage_writer=writer, process_group=group, no_dist=group is None)
    except dcp.CheckpointException as error:
        raise OSError(_first_cause(error)) from error


def read_tensors(tensors: dict[str, Tensor], checkpoint: Checkpoint) -> None:
    """Fills this rank's shards of `tensors`, on its own."""
    _allow_single_process()
    reader = _SafeReader(checkpoint.path)
    stored = reader.read_metadata().state_dict_metadata
    for name, tensor in tensors.items():
        entry = stored.get(name)
        # Anything but a tensor would be unpickled.
        if not isinstance(entry, TensorStorageMetadata) or entry.size != tensor.shape:
            raise checkpoint.damaged(f"it has no tensor {name} of shape {list(tensor.shape)}")
    try:
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    except dcp.CheckpointException as error:
        cause = _first_cause(error).partition("\n")[0][:120]
        raise checkpoint.damaged(f"a .distcp file is missing or cut short: {cause}") from None


def read_weights(tensors: Mapping[str, Tensor], checkpoint: Checkpoint) -> None:
    """The same for tensors that bear the names of parameters."""
    read_tensors({f"model.{name}": tensor for name, tensor in tensors.items()}, checkpoint)


def read_averaged_weights(tensors: Mapping[str, Tensor], checkpoint: Checkpoint) -> None:
    """What was not trained, such as a frozen matrix, has no average and is read as it is."""
    averages = CheckpointTensors(checkpoint).under("callbacks").under(RUNNING_AVERAGE)
    averages.fill({name: tensor for name, tensor in tensors.items() if name in averages})
    others = {name: tensor for name, tensor in tensors.items() if name not in averages}
    CheckpointTensors(checkpoint).under("model").fill(others)


def _first_cause(error: dcp.CheckpointException) -> str:
    return str(next(iter(error.failures.values()))[0])


def _allow_single_process() -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninit")


class _SafeReader(dcp.FileSystemReader):
    """torch unpickles `.metadata` freely, which would let a checkpoint run code."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        checkpoint = Checkpoint(Path(self.path))
        try:
            with (checkpoint.path / ".metadata").open("rb") as file:
                metadata = _MetadataUnpickler(file).load()
        except UserError as error:
            raise UserError(f"{checkpoint.path / '.metadata'} {error}") from None
        except Exception as error:  # a damaged pickle raises anything
            raise checkpoint.damaged(f".metadata: {error}") from None
        if not isinstance(metadata, Metadata):
            raise checkpoint.damaged(".metadata describes no tensors")
        return metadata


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _METADATA_GLOBALS.get(module, ()):
            raise UserError(
                f"asks to run {module}.{name}, which no checkpoint needs. "
                "It was not loaded: get a copy from a source that you trust."
            )
        return super().find_class(module, name)
