"""Tensors in their files, plain or quantized. Each is sliced like a tensor, and read only there."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from bytelatent.core.errors import UserError
from bytelatent.core.shards import Region
from bytelatent.pretrained.hf.files import unreadable_weights

_MXFP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MXFP4_BLOCK = 32


@dataclass(frozen=True)
class Stored:
    path: Path
    name: str
    shape: list[int]
    dtype: str

    def __getitem__(self, region: Any) -> Any:
        # Opened each time: pages that stay mapped would add up to the whole model.
        with safe_open(self.path, "pt") as file:
            return file.get_slice(self.name)[region]

    def whole(self) -> Tensor:
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(self.name)

    def check_shape(self, shape: list[int]) -> None:
        if self.shape != shape:
            raise UserError(
                f"{self.path}: {self.name} has the shape {self.shape}, "
                f"but config.json calls for {shape}."
            )


@dataclass(frozen=True)
class _BlockScaled:
    codes: Stored
    scales: Stored
    block: tuple[int, int]

    def __getitem__(self, region: Region) -> Tensor:
        rows, columns = (
            torch.arange(span.start, span.stop) // size
            for span, size in zip(region, self.block, strict=True)
        )
        return self.codes[region].float() * self.scales[:].float()[rows][:, columns]


@dataclass(frozen=True)
class _Mxfp4:
    """[experts, inputs, outputs], in 4 bits each. Every 32 inputs share a power of two."""

    codes: Stored
    """[experts, outputs, inputs / 32, 16]. A byte has two, and the first is in its low half."""
    exponents: Stored
    """[experts, outputs, inputs / 32], with 127 added."""

    def __getitem__(self, region: Region) -> Tensor:
        experts, inputs, outputs = region
        magnitudes = torch.tensor(_MXFP4_MAGNITUDES)
        meanings = torch.cat([magnitudes, -magnitudes])
        matrices = []
        for expert in range(experts.start, experts.stop):  # All at once, the indices would be huge.
            packed = self.codes[expert : expert + 1, outputs][0]
            codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
            exponents = self.exponents[expert : expert + 1, outputs][0].int() - 127
            values = torch.ldexp(meanings[codes.int()], exponents[..., None])
            matrices.append(values.flatten(1)[:, inputs])
        return torch.stack(matrices).mT


def take(
    found: dict[str, Stored], name: str, shape: list[int], fp8_block: tuple[int, int] | None
) -> Stored | _BlockScaled | _Mxfp4:
    """Removes it from `found`, with any scales."""
    if name not in found:
        return _take_mxfp4(found, name, shape)
    tensor = found.pop(name)
    tensor.check_shape(shape)
    if tensor.dtype in ("F64", "F32", "F16", "BF16"):
        return tensor
    if tensor.dtype != "F8_E4M3" or len(shape) != 2:
        raise UserError(f"{tensor.path}: {name} is quantized ({tensor.dtype}). Use the original.")
    scales, block = found.pop(f"{name}_scale_inv", None), fp8_block
    if scales is None or block is None:
        lack = (
            f"its scales, {name}_scale_inv, are" if block else "config.json's weight_block_size is"
        )
        raise UserError(f"{tensor.path}: {name} is in fp8, but {lack} missing. Download it again.")
    if scales.shape != [-(-size // step) for size, step in zip(shape, block, strict=True)]:
        raise UserError(
            f"{scales.path}: {scales.name} has the shape {scales.shape}, which is not one scale "
            f"for each {list(block)} of {shape}. Check config.json's weight_block_size."
        )
    return _BlockScaled(tensor, scales, block)


def _take_mxfp4(found: dict[str, Stored], name: str, shape: list[int]) -> _Mxfp4:
    codes, exponents = found.pop(f"{name}_blocks"), found.pop(f"{name}_scales", None)
    if exponents is None or {codes.dtype, exponents.dtype} != {"U8"} or len(shape) != 3:
        raise UserError(
            f"{codes.path}: {codes.name} is not MXFP4, which is bytes with {name}_scales beside "
            "them. Download it again."
        )
    experts, inputs, outputs = shape
    exponents.check_shape([experts, outputs, inputs // _MXFP4_BLOCK])
    codes.check_shape([*exponents.shape, _MXFP4_BLOCK // 2])
    return _Mxfp4(codes, exponents)


def list_tensors(path: Path) -> list[Stored]:
    try:
        file = safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise unreadable_weights(path, error) from None
    slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    return [Stored(path, name, each.get_shape(), each.get_dtype()) for name, each in slices.items()]
