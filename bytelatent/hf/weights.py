"""Their tensors and ours, both ways, a piece at a time."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from bytelatent.core.errors import UserError
from bytelatent.core.shards import Region, WeightSource
from bytelatent.hf.families import Family, Link
from bytelatent.models.config import ModelConfig
from bytelatent.models.decoder import parameter_shapes

_HEAD, _SCORE = "lm_head.weight", "score.weight"
# Constants that older releases saved beside the weights.
_BUFFERS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")


@dataclass(frozen=True)
class Stack:
    """One of their tensors: `groups` times over, a group's rows of each of our `parts`."""

    name: str
    parts: Mapping[str, torch.Size]
    groups: int
    transposed: bool

    @property
    def shape(self) -> list[int]:
        shapes = list(self.parts.values())
        shape = [sum(each[0] for each in shapes), *shapes[0][1:]]
        return shape[::-1] if self.transposed else shape

    def join(self, ours: Mapping[str, Tensor]) -> Tensor:
        grouped = [ours[name].unflatten(0, (self.groups, -1)) for name in self.parts]
        stacked = torch.cat(grouped, dim=1).flatten(0, 1)
        return stacked.T.contiguous() if self.transposed else stacked

    def read(self, theirs: Any, part: str, region: Region) -> Tensor:
        """A region of one part. `theirs` is sliced like a tensor, and read only where it is."""
        sizes = [shape[0] // self.groups for shape in self.parts.values()]
        place = list(self.parts).index(part)
        our_rows = torch.arange(region[0].start, region[0].stop)
        rows = our_rows // sizes[place] * sum(sizes) + sum(sizes[:place]) + our_rows % sizes[place]
        span = (slice(int(rows[0]), int(rows[-1]) + 1), *region[1:])
        block = theirs[span[::-1]].T if self.transposed else theirs[span]
        return block if self.groups == 1 else block[rows - rows[0]]


def stacks(family: Family, config: ModelConfig) -> Iterator[Stack]:
    """Their tensors for this model, named in full."""
    shapes = parameter_shapes(config)
    for link in (*family.links, Link("score", ("score",))):
        for layer in range(config.n_layers if "{}" in link.theirs else 1):
            for kind in ("weight", "bias"):
                names = [f"{module.format(layer)}.{kind}" for module in link.ours]
                if names[0] in shapes:
                    name = f"{link.theirs.format(layer)}.{kind}"
                    yield Stack(
                        name if name in (_HEAD, _SCORE) else family.prefix + name,
                        {name: shapes[name] for name in names},
                        groups=config.n_heads if link.by_head else 1,
                        transposed=link.transposed and kind == "weight",
                    )


def open_weights(paths: Sequence[Path], family: Family, config: ModelConfig) -> WeightSource:
    """Checks every name and shape before any value is read."""
    folder, found = paths[0].parent, {}
    for path in paths:
        for name, file in _list_tensors(path).items():
            is_whole = name in (_HEAD, _SCORE) or name.startswith(family.prefix)
            found[name if is_whole else family.prefix + name] = (path, name, file)
    expected = {stack.name: stack for stack in stacks(family, config)}
    for name, stack in expected.items():
        if name not in found:
            raise UserError(f"{folder} has no tensor {name}, which its config.json calls for.")
        path, _, tensor = found[name]
        if tensor.get_shape() != stack.shape:
            raise UserError(
                f"{path}: {name} has the shape {tensor.get_shape()}, "
                f"but config.json calls for {stack.shape}."
            )
        if tensor.get_dtype() not in ("F64", "F32", "F16", "BF16"):
            raise UserError(
                f"{path}: {name} is quantized ({tensor.get_dtype()}). Use the original."
            )
    owners = {part: stack for stack in expected.values() for part in stack.parts}
    spare = {name for name in found.keys() - expected.keys() if not _BUFFERS.fullmatch(name)}
    embedding = found[owners["embedding.weight"].name][2]
    if _HEAD in spare and _are_equal(found[_HEAD][2], embedding):
        spare.remove(_HEAD)  # a tied head that was saved twice
    if spare:
        raise UserError(
            f"{folder} has tensors that its config.json has no place for: "
            f"{', '.join(sorted(spare)[:4])}. Check that the files belong together."
        )
    places = {name: found[name][:2] for name in expected}

    def region_of(name: str, region: Region) -> Tensor:
        path, stored_name = places[owners[name].name]
        # Opened each time: pages that stay mapped would add up to the whole model.
        with safe_open(path, "pt") as file:
            return owners[name].read(file.get_slice(stored_name), name, region)

    return region_of


def _are_equal(first: Any, second: Any) -> bool:
    if (shape := first.get_shape()) != second.get_shape():
        return False
    parts = (slice(at, min(at + 4096, shape[0])) for at in range(0, shape[0], 4096))
    return all(torch.equal(first[part], second[part]) for part in parts)


def _list_tensors(path: Path) -> dict[str, Any]:
    try:
        file = safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"{path} is cut short or is not a safetensors file ({error}). Download it again."
        ) from None
    return {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
