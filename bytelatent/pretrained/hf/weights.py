"""Their tensors and ours, both ways, a piece at a time."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from bytelatent.core.errors import UserError
from bytelatent.core.roles import VECTOR, parameter_roles
from bytelatent.core.shards import Region, WeightSource
from bytelatent.models.building import on_meta
from bytelatent.models.config import ModelConfig
from bytelatent.pretrained.hf.family import Family, Link, Settings
from bytelatent.pretrained.hf.stored_tensors import Stored, list_tensors, take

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
    axis: int = 0
    """In which the parts are stacked: 1 if the experts come first."""
    is_copy: bool = False

    @property
    def names(self) -> list[str]:
        return [self.name.replace("*", str(number)) for number in range(self.experts or 1)]

    @property
    def shape(self) -> list[int]:
        """Of each of their tensors."""
        shapes = list(self.parts.values())
        shape = list(shapes[0])
        shape[self.axis] = sum(each[self.axis] for each in shapes)
        if self.transposed:
            shape[-2:] = shape[-1], shape[-2]
        return shape[1:] if self.experts else shape

    def join(self, ours: Mapping[str, Tensor]) -> Tensor:
        axis = self.axis
        grouped = [ours[name].unflatten(axis, (self.groups, -1)) for name in self.parts]
        stacked = torch.cat(grouped, dim=axis + 1).flatten(axis, axis + 1)
        if self.paired_head:
            stacked = stacked[paired_rows(len(stacked), self.paired_head).argsort()]
        return stacked.mT.contiguous() if self.transposed else stacked

    def tensors(self, ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
        joined = self.join(ours)
        pieces = [each.clone() for each in joined] if self.experts else [joined]
        factors = {self.scaled_by: joined.new_ones(len(joined))} if self.scaled_by else {}
        return dict(zip(self.names, pieces, strict=True)) | factors

    def read(self, theirs: Any, part: str, region: Region) -> Tensor:
        """A region of one part. `theirs` is sliced like a tensor, and read only where it is."""
        if self.paired_head:
            return theirs[:, region[1]][paired_rows(self.shape[0], self.paired_head)[region[0]]]
        axis, place = self.axis, list(self.parts).index(part)
        sizes = [shape[axis] // self.groups for shape in self.parts.values()]
        our_rows = torch.arange(region[axis].start, region[axis].stop)
        rows = our_rows // sizes[place] * sum(sizes) + sum(sizes[:place]) + our_rows % sizes[place]
        span = (*region[:axis], slice(int(rows[0]), int(rows[-1]) + 1), *region[axis + 1 :])
        block = theirs[(*span[:-2], span[-1], span[-2])].mT if self.transposed else theirs[span]
        return block if self.groups == 1 else block.index_select(axis, rows - rows[0])


def paired_rows(count: int, head_width: int) -> Tensor:
    """Where our rows are in a matrix whose heads rotate neighbours, rather than halves."""
    return torch.arange(count).view(-1, head_width // 2, 2).mT.flatten()


def stacks(family: Family, config: ModelConfig) -> Iterator[Stack]:
    """Their tensors for this model, named in full."""
    model = on_meta(config)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    roles = parameter_roles(model)
    for link, layer, ours in _places(family, config):
        head_width = (config.of_stack(link.stack) if link.stack else config).head_width
        for kind in [""] if link.is_tensor else [".weight", ".bias"]:
            names = [module + kind for module in ours]
            if names[0] not in shapes:
                continue
            name = link.theirs.format(layer) + kind
            yield Stack(
                name if name in (_HEAD, _SCORE) else family.prefix + name,
                {name: shapes[name] for name in names},
                groups=link.repeats(config) if link.repeats else 1,
                transposed=link.transposed and kind != ".bias",
                experts=shapes[names[0]][0] if "*" in name else 0,
                paired_head=head_width * link.is_paired,
                scaled_by=link.scaled_by and family.prefix + link.scaled_by.format(layer),
                axis=int(roles.get(names[0], VECTOR).is_stack),
                is_copy=link.is_copy,
            )


def _places(family: Family, config: ModelConfig) -> Iterator[tuple[Link, int, list[str]]]:
    """Each link in each layer, with the names of our modules there."""

    def applying(*links: Link) -> list[Link]:
        return [link for link in links if link.when is None or link.when(config)]

    for link in applying(*family.links, Link("score", ("score",))):
        for layer in range(config.deepest if "{}" in link.theirs else 1):
            yield link, layer, [name.format(layer) for name in link.ours]
    for layer in config.mtp.layers_after(config.n_layers - 1) if family.draft_links else ():
        for link in applying(*family.links, *family.draft_links):
            names = [f"mtp.{name.format(layer)}" if "{}" in name else name for name in link.ours]
            if "{}" in link.theirs:
                yield link, layer, names


def count_draft_layers(paths: Sequence[Path], family: Family, config: ModelConfig) -> int:
    """By the files: transformers keeps the number in config.json, and drops the weights."""
    mark, names = family.draft_links[0].theirs, _by_name(paths, family)
    marks = (f"{family.prefix}{mark.format(layer)}.weight" for layer in count(config.n_layers))
    return next(number for number, name in enumerate(marks) if name not in names)


def _by_name(paths: Sequence[Path], family: Family) -> dict[str, Stored]:
    """Under the names that the links have, and without those that are left out."""
    found = {}
    for stored in (each for path in paths for each in list_tensors(path)):
        name = stored.name
        for old in (old for old in family.renames if stored.name.startswith(old)):
            name = family.renames[old] + stored.name.removeprefix(old)
        is_whole = name in (_HEAD, _SCORE) or name.startswith(family.prefix)
        found[name if is_whole else family.prefix + name] = stored
    return {name: each for name, each in found.items() if not name.startswith(family.left_out)}


def open_weights(
    paths: Sequence[Path], family: Family, config: ModelConfig, fp8_block: tuple[int, int] | None
) -> WeightSource:
    """Checks every name and shape before any value is read."""
    folder, found = paths[0].parent, _by_name(paths, family)
    layout = [stack for stack in stacks(family, config) if not stack.is_copy]
    if family.other_links:
        others = stacks(replace(family, links=family.other_links), config)
        layout += [stack for stack in others if stack.name in found]
    owners = {part: stack for stack in layout for part in stack.parts}
    shapes = {name: stack.shape for stack in owners.values() for name in stack.names}
    shapes |= {each.scaled_by: each.shape[:1] for each in owners.values() if each.scaled_by}
    if missing := next(
        (name for name in shapes if not {name, f"{name}_blocks"} & found.keys()), None
    ):
        raise UserError(f"{folder} has no tensor {missing}, which its config.json calls for.")
    embedding = found[owners["embedding.weight"].name]
    theirs = {name: take(found, name, shape, fp8_block) for name, shape in shapes.items()}
    if _HEAD in found and _are_equal(found[_HEAD], embedding):
        del found[_HEAD]  # a tied head that was saved twice
    spare = {
        name for name in found if not (_BUFFERS.fullmatch(name) or name.startswith(family.carried))
    }
    if family.has_draft_layer:
        more = count_draft_layers(paths, family, config) if family.draft_links else 0
        layers = range(config.n_layers, config.n_layers + max(1, more))
        drafting = tuple(f"{family.prefix}layers.{layer}." for layer in layers)
        spare = {name for name in spare if not name.startswith(drafting)}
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
    listed = (each for path in paths for each in list_tensors(path))
    tensors = {each.name: each.whole() for each in listed if each.name.startswith(family.carried)}
    if not (tensors and family.dialect):
        return None
    return save(tensors, {"settings": json.dumps(family.dialect.carried_settings(settings))})


def unpack_carried(content: bytes) -> tuple[Settings, dict[str, Tensor]]:
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return json.loads(header["__metadata__"]["settings"]), load(content)


def _are_equal(first: Stored, second: Stored) -> bool:
    if (shape := first.shape) != second.shape:
        return False
    parts = (slice(at, min(at + 4096, shape[0])) for at in range(0, shape[0], 4096))
    return all(torch.equal(first[part], second[part]) for part in parts)
