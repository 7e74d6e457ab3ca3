"""Their tensors and ours, both ways, a piece at a time."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from bytelatent.core.errors import UserError
from bytelatent.core.shards import Region, WeightSource
from bytelatent.models.building import parameter_shapes
from bytelatent.models.config import ModelConfig
from bytelatent.pretrained.hf.family import Family, Link, Settings
from bytelatent.pretrained.hf.files import unreadable_weights

_HEAD, _SCORE = "lm_head.weight", "score.weight"
# Constants that older releases saved beside the weights.
_BUFFERS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")


@dataclass(frozen=True)
class Stack:
    """One of their tensors: `groups` times over, a group's rows of each of our `parts`.

    Where we have one tensor for so many `experts`, they have one for each, and `name` has a *.
    Without it, they too have one, in which each expert's matrices are stacked.
    """

    name: str
    parts: Mapping[str, torch.Size]
    groups: int
    transposed: bool
    experts: int = 0
    scaled_by: str | None = None
    paired_head: int = 0
    """The width of their heads, if they rotate neighbours."""

    @property
    def names(self) -> list[str]:
        return [self.name.replace("*", str(number)) for number in range(self.experts or 1)]

    @property
    def shape(self) -> list[int]:
        """Of each of their tensors."""
        shapes = [shape[bool(self.experts) :] for shape in self.parts.values()]
        shape = list(shapes[0])
        shape[self._rows] = sum(each[self._rows] for each in shapes)
        return shape[::-1] if self.transposed else shape

    @property
    def _rows(self) -> int:
        """Their dimension in which the parts are stacked."""
        return 0 if self.experts else max(0, len(next(iter(self.parts.values()))) - 2)

    def join(self, ours: Mapping[str, Tensor]) -> Tensor:
        if self._rows:
            return torch.cat([ours[name] for name in self.parts], 1)
        grouped = [ours[name].unflatten(0, (self.groups, -1)) for name in self.parts]
        stacked = torch.cat(grouped, dim=1).flatten(0, 1)
        if self.paired_head:
            stacked = stacked[paired_rows(len(stacked), self.paired_head).argsort()]
        return stacked.T.contiguous() if self.transposed else stacked

    def tensors(self, ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
        joined = self.join(ours)
        pieces = [each.clone() for each in joined] if self.experts else [joined]
        factors = {self.scaled_by: joined.new_ones(len(joined))} if self.scaled_by else {}
        return dict(zip(self.names, pieces, strict=True)) | factors

    def read(self, theirs: Any, part: str, region: Region) -> Tensor:
        """A region of one part. `theirs` is sliced like a tensor, and read only where it is."""
        if self.paired_head:
            return theirs[:, region[1]][paired_rows(self.shape[0], self.paired_head)[region[0]]]
        axis, place = self._rows, list(self.parts).index(part)
        sizes = [shape[axis] // self.groups for shape in self.parts.values()]
        our_rows = torch.arange(region[axis].start, region[axis].stop)
        rows = our_rows // sizes[place] * sum(sizes) + sum(sizes[:place]) + our_rows % sizes[place]
        span = (*region[:axis], slice(int(rows[0]), int(rows[-1]) + 1), *region[axis + 1 :])
        block = theirs[span[::-1]].T if self.transposed else theirs[span]
        return block if self.groups == 1 else block[rows - rows[0]]


def paired_rows(count: int, head_width: int) -> Tensor:
    """Where our rows are in a matrix whose heads rotate neighbours, rather than halves."""
    return torch.arange(count).view(-1, head_width // 2, 2).mT.flatten()


def stacks(family: Family, config: ModelConfig) -> Iterator[Stack]:
    """Their tensors for this model, named in full."""
    shapes, has_query_latent = parameter_shapes(config), bool(config.mla and config.mla.query_rank)
    for link in (*family.links, Link("score", ("score",))):
        if link.has_query_latent not in (None, has_query_latent):
            continue
        head_width = (config.of_stack(link.stack) if link.stack else config).head_width
        for layer in range(config.deepest if "{}" in link.theirs else 1):
            for kind in [""] if link.is_tensor else [".weight", ".bias"]:
                names = [module.format(layer) + kind for module in link.ours]
                if names[0] in shapes:
                    name = link.theirs.format(layer) + kind
                    yield Stack(
                        name if name in (_HEAD, _SCORE) else family.prefix + name,
                        {name: shapes[name] for name in names},
                        groups=config.n_heads if link.by_head else 1,
                        transposed=link.transposed and kind == ".weight",
                        experts=shapes[names[0]][0] if "*" in name else 0,
                        paired_head=head_width * link.is_paired,
                        scaled_by=link.scaled_by and family.prefix + link.scaled_by.format(layer),
                    )


@dataclass(frozen=True)
class _Stored:
    """A tensor in a file. It is sliced like a tensor, and read only where it is."""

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


@dataclass(frozen=True)
class _BlockScaled:
    codes: _Stored
    scales: _Stored
    block: tuple[int, int]

    def __getitem__(self, region: Region) -> Tensor:
        rows, columns = (
            torch.arange(span.start, span.stop) // size
            for span, size in zip(region, self.block, strict=True)
        )
        return self.codes[region].float() * self.scales[:].float()[rows][:, columns]


def open_weights(
    paths: Sequence[Path], family: Family, config: ModelConfig, fp8_block: tuple[int, int] | None
) -> WeightSource:
    """Checks every name and shape before any value is read."""
    folder, found = paths[0].parent, {}
    for stored in (each for path in paths for each in _list_tensors(path)):
        is_whole = stored.name in (_HEAD, _SCORE) or stored.name.startswith(family.prefix)
        found[stored.name if is_whole else family.prefix + stored.name] = stored
    owners = {part: stack for stack in stacks(family, config) for part in stack.parts}
    shapes = {name: stack.shape for stack in owners.values() for name in stack.names}
    shapes |= {each.scaled_by: each.shape[:1] for each in owners.values() if each.scaled_by}
    if missing := next((name for name in shapes if name not in found), None):
        raise UserError(f"{folder} has no tensor {missing}, which its config.json calls for.")
    embedding = found[owners["embedding.weight"].name]
    theirs = {name: _take(found, name, shape, fp8_block) for name, shape in shapes.items()}
    if _HEAD in found and _are_equal(found[_HEAD], embedding):
        del found[_HEAD]  # a tied head that was saved twice
    spare = {
        name for name in found if not (_BUFFERS.fullmatch(name) or name.startswith(family.carried))
    }
    if family.has_draft_layer:
        spare = {n for n in spare if not n.startswith(f"{family.prefix}layers.{config.n_layers}.")}
    if spare:
        raise UserError(
            f"{folder} has tensors that its config.json has no place for: "
            f"{', '.join(sorted(spare)[:4])}. Check that the files belong together."
        )

    def region_of(name: str, region: Region) -> Tensor:
        stack = owners[name]
        if stack.experts:
            return torch.stack([theirs[each][region[1:]] for each in stack.names[region[0]]])
        values = stack.read(theirs[stack.name], name, region)
        if stack.scaled_by is None:
            return values
        return values.float() * theirs[stack.scaled_by][region[:1]].float()[:, None, None]

    return region_of


def pack_carried(paths: Sequence[Path], family: Family, settings: Settings) -> bytes | None:
    """What an export is to get unchanged, as a safetensors file."""
    listed = (each for path in paths for each in _list_tensors(path))
    tensors = {each.name: each.whole() for each in listed if each.name.startswith(family.carried)}
    if not (tensors and family.dialect):
        return None
    return save(tensors, {"settings": json.dumps(family.dialect.carried_settings(settings))})


def unpack_carried(content: bytes) -> tuple[Settings, dict[str, Tensor]]:
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return json.loads(header["__metadata__"]["settings"]), load(content)


def _take(
    found: dict[str, _Stored], name: str, shape: list[int], block: tuple[int, int] | None
) -> _Stored | _BlockScaled:
    """Removes it from `found`, with any scales."""
    tensor = found.pop(name)
    if tensor.shape != shape:
        raise UserError(
            f"{tensor.path}: {name} has the shape {tensor.shape}, "
            f"but config.json calls for {shape}."
        )
    if tensor.dtype in ("F64", "F32", "F16", "BF16"):
        return tensor
    if tensor.dtype != "F8_E4M3" or len(shape) != 2:
        raise UserError(f"{tensor.path}: {name} is quantized ({tensor.dtype}). Use the original.")
    scales = found.pop(f"{name}_scale_inv", None)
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


def _are_equal(first: _Stored, second: _Stored) -> bool:
    if (shape := first.shape) != second.shape:
        return False
    parts = (slice(at, min(at + 4096, shape[0])) for at in range(0, shape[0], 4096))
    return all(torch.equal(first[part], second[part]) for part in parts)


def _list_tensors(path: Path) -> list[_Stored]:
    try:
        file = safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise unreadable_weights(path, error) from None
    slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    return [
        _Stored(path, name, each.get_shape(), each.get_dtype()) for name, each in slices.items()
    ]
