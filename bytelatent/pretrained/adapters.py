"""LoRA's result apart from any layout: small tensors that change a base model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bytelatent.core.shards import Region, fill
from bytelatent.models.building import on_meta
from bytelatent.models.config import ModelConfig
from bytelatent.models.lora import nf4
from bytelatent.models.lora.adapters import adapt
from bytelatent.models.lora.config import LoraConfig
from bytelatent.pretrained.base import Pretrained, Reader


@dataclass(frozen=True)
class LowRank:
    a: Tensor
    b: Tensor
    scale: float


@dataclass(frozen=True)
class Rows:
    """Some tokens' rows of an embedding or a head, which were trained in full."""

    tokens: Tensor
    values: Tensor


@dataclass(frozen=True)
class Adapters:
    model: ModelConfig
    base: Pretrained
    low_rank: Mapping[str, LowRank]
    """By the name of the weight that each is added to."""
    replaced: Mapping[str, Tensor]
    """Parameters that were trained in full."""
    quantized: Mapping[str, int]
    """The weights that training saw in 4 bits -> their block size."""
    rows: Mapping[str, Rows] = field(default_factory=dict)
    """By the name of the weight whose rows they replace."""

    @classmethod
    def of_run(
        cls, read: Reader, model: ModelConfig, lora: LoraConfig, base: Pretrained | None
    ) -> "Adapters":
        """Without a `base`, `read` has the frozen weights too."""
        adapt(decoder := on_meta(model), lora)
        shapes = {name: tensor.shape for name, tensor in decoder.state_dict().items()}
        read(
            tensors := {name: torch.empty(shapes[name]) for name in filter(lora.is_trained, shapes)}
        )
        low_rank = {}
        for owner in _owners(shapes, ".adapter.a"):
            a, b = (tensors.pop(f"{owner}.adapter.{letter}") for letter in "ab")
            low_rank[f"{owner}.weight"] = LowRank(a, b, lora.scale)
        base = base or Pretrained("", model, lambda: read, None)
        return cls(model, base, low_rank, tensors, quantized_weights(model, lora))

    def merged(self) -> Reader:
        read_base = self.base.open_weights()

        def read(tensors: Mapping[str, Tensor]) -> None:
            special = {*self.low_rank, *self.replaced, *self.quantized, *self.rows}
            read_base({name: tensor for name, tensor in tensors.items() if name not in special})

            def region_of(name: str, region: Region) -> Tensor:
                return self._merge(name, tensors[name].shape, read_base)[region]

            fill({name: tensor for name, tensor in tensors.items() if name in special}, region_of)

        return read

    def _merge(self, name: str, shape: torch.Size, read_base: Reader) -> Tensor:
        """One whole matrix, in fp32."""
        if (weight := self.replaced.get(name)) is None:
            read_base({name: (weight := torch.empty(shape))})
        if name in self.quantized:
            weight = nf4.dequantize(**nf4.quantize(weight, self.quantized[name]))
        weight = weight.float()
        if rows := self.rows.get(name):
            weight = weight.index_copy(0, rows.tokens, rows.values)
        if change := self.low_rank.get(name):
            weight = weight + change.scale * change.b @ change.a
        return weight

    def changes_alike(self, first: str, second: str) -> bool:
        """Whether two weights that are equal in the base stay so."""
        ours, theirs = self._changes_to(first), self._changes_to(second)
        return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)

    def _changes_to(self, name: str) -> dict[str, Tensor]:
        changes = {"whole": self.replaced[name]} if name in self.replaced else {}
        if rows := self.rows.get(name):
            changes |= {"tokens": rows.tokens, "rows": rows.values}
        if change := self.low_rank.get(name):
            changes |= {"a": change.a, "b": change.scale * change.b}
        return changes

    @property
    def goes_beyond_lora_runs(self) -> bool:
        """A PEFT adapter may change the embedding or the head in ways that our runs do not."""
        base = self.base.model
        return bool(
            self.rows
            or any(name.endswith(("embedding.weight", "output.weight")) for name in self.low_rank)
            or self.model.vocab_size != base.vocab_size
            or self.model.weight_tying != base.weight_tying
        )


def quantized_weights(model: ModelConfig, lora: LoraConfig) -> dict[str, int]:
    adapt(decoder := on_meta(model), lora)
    owners = _owners(decoder.state_dict(), ".quantized.codes")
    return {f"{owner}.weight": lora.block_size for owner in owners}


def _owners(names: Mapping[str, object], ending: str) -> list[str]:
    return [name.removesuffix(ending) for name in names if name.endswith(ending)]
