"""A run, as far as its size depends on it."""

from dataclasses import dataclass, replace
from functools import cache

from torch import nn

from bytelatent.core.roles import parameter_roles
from bytelatent.data.config import DataConfig
from bytelatent.models.building import on_meta
from bytelatent.models.config import ModelConfig
from bytelatent.models.flops import count_active
from bytelatent.models.stage import Stage
from bytelatent.objectives.config import ObjectiveConfig, Online
from bytelatent.optim.config import OptimConfig
from bytelatent.parallel.config import DistributedConfig
from bytelatent.parallel.layout import Layout
from bytelatent.parallel.stages import Pipeline

BYTES = {"bf16": 2, "fp32": 4}


@dataclass(frozen=True)
class Count:
    """Parameters, as tensor parallelism treats them."""

    cut: int = 0
    copied: int = 0

    def __add__(self, other: "Count") -> "Count":
        return Count(self.cut + other.cut, self.copied + other.copied)

    def on_each_of(self, ranks: int) -> float:
        return self.cut / ranks + self.copied


@dataclass(frozen=True)
class Anatomy:
    """Read off the real decoder, built without storage."""

    blocks: list[Count]
    """Without their experts."""
    experts: list[int]
    vocabulary: Count
    """The embedding's, which are as many as the head's."""
    opening: Count
    """The rest of what comes before the first block."""
    closing: Count
    other_units: list[Count]
    """A BLT's blocks, besides its local decoder's."""
    other_tables: list[Count]
    """A BLT's tables of n-grams."""
    total: int
    hidden: int
    active: int
    flops_per_token: float


def anatomy(model: ModelConfig, length: int) -> Anatomy:
    return _anatomy(model.model_dump_json(), length)


@cache
def _anatomy(model: str, length: int) -> Anatomy:
    decoder = on_meta(ModelConfig.model_validate_json(model))
    parts: dict[str, Count] = {}
    for name, module in decoder.named_modules():
        part = name.removeprefix("layers.").partition(".")[0] + " experts" * (".experts." in name)
        parts[part] = parts.get(part, Count()) + _own_count(module)

    def together(*names: str) -> Count:
        return sum((parts.get(name, Count()) for name in names), Count())

    def others(are_tables: bool) -> list[Count]:
        units = [u for u in decoder.units if u.layer is None and u.is_table == are_tables]
        return [sum(map(_own_count, unit.module.modules()), Count()) for unit in units]

    hidden = {name for name, role in parameter_roles(decoder).items() if role.kind == "hidden"}
    return Anatomy(
        [parts[str(layer)] for layer in decoder.blocks],
        [together(f"{layer} experts").cut for layer in decoder.blocks],
        parts["embedding"],
        together("position_embedding", "embedding_norm", "canvas", "into_latent", "from_latent"),
        together("norm", ""),
        others(are_tables=False),
        others(are_tables=True),
        total=sum(parameter.numel() for parameter in decoder.parameters()),
        hidden=sum(p.numel() for name, p in decoder.named_parameters() if name in hidden),
        active=count_active(decoder, decoder.config),
        flops_per_token=decoder.flops_per_token(length),
    )


def _own_count(module: nn.Module) -> Count:
    cuts, own = getattr(module, "shard_dims", {}), module.named_parameters(recurse=False)
    return sum((Count(p.numel()) if n in cuts else Count(0, p.numel()) for n, p in own), Count())


@dataclass(frozen=True)
class Setting:
    model: ModelConfig
    data: DataConfig
    objective: ObjectiveConfig
    optim: OptimConfig
    distributed: DistributedConfig
    layout: Layout
    pipeline: Pipeline
    anatomy: Anatomy
    on_gpu: bool = True
    patches: int = 0
    """That a BLT has room for in a row."""

    @property
    def other_stacks(self) -> list["Setting"]:
        """A BLT's encoder and latent transformer, as if each were the model."""
        if self.model.blt is None:
            return []
        by_patch = self.data.model_copy(update={"seq_len": self.patches})
        return [
            replace(self, model=self.model.of_stack("encoder")),
            replace(self, model=self.model.of_stack("latent"), data=by_patch),
        ]

    @property
    def value_bytes(self) -> int:
        return BYTES[self.distributed.model_dtype]

    @property
    def moment_bytes(self) -> float:
        """For the mean parameter. Muon has one moment."""
        saved = self.anatomy.hidden / self.anatomy.total * (self.optim.name == "muon")
        return (2 - saved) * BYTES[self.optim.moments_dtype]

    @property
    def tokens(self) -> float:
        """Of one microbatch, on one context rank."""
        length = self.data.seq_len
        if self.model.diffusion:
            length += self.model.diffusion.canvas_length
        if isinstance(self.objective, Online):
            # A row has room for its prompt and one completion. A pair's second one comes on top.
            length += self._sampled_tokens_in_a_row - self.objective.rollout.max_new_tokens
        return self.data.batch_size * length / self.layout.context

    @property
    def scored_tokens(self) -> float:
        """The most of those that reach the head."""
        if isinstance(self.objective, Online):
            return self.data.batch_size * self._sampled_tokens_in_a_row / self.layout.context
        return self.tokens

    @property
    def _sampled_tokens_in_a_row(self) -> int:
        objective = self.objective
        assert isinstance(objective, Online)
        completions = objective.completions_per_prompt // objective.rows_per_record
        return completions * objective.rollout.max_new_tokens

    @property
    def stream_bytes(self) -> float:
        """Of one rank's residual stream."""
        return self.tokens * self.model.dim * self.value_bytes / self.layout.tensor

    @property
    def copies_of_tokens(self) -> int:
        """That a block makes for its experts."""
        return self.model.moe.top_k if self.model.moe else 0

    @property
    def hidden_width(self) -> int:
        """Of all feed-forwards that a token meets in a block."""
        model, moe = self.model, self.model.moe
        return moe.top_k * model.expert_width + (moe.shared_dim or 0) if moe else model.ffn_width

    def stages_of(self, rank: int) -> list[Stage]:
        return list(self.pipeline.stages_of(rank).values())

    def parameters_of(self, rank: int) -> tuple[list[float], float]:
        """Of each FSDP unit that a pipeline rank has, and of the rest, before FSDP shards them."""
        stages, parts, tensor = self.stages_of(rank), self.anatomy, self.layout.tensor
        is_first, is_last = any(s.is_first for s in stages), any(s.is_last for s in stages)
        rest = [parts.opening] * is_first + [parts.closing] * is_last
        tables = is_first or is_last if self.model.weight_tying else is_first + is_last
        units = self.blocks_of(rank) + [each.on_each_of(tensor) for each in parts.other_tables]
        return units, sum(rest + [parts.vocabulary] * tables, Count()).on_each_of(tensor)

    def blocks_of(self, rank: int) -> list[float]:
        """The parameters of each."""
        parts, tensor = self.anatomy, self.layout.tensor
        layers = [layer for stage in self.stages_of(rank) for layer in stage.layers]
        blocks = [parts.blocks[n].on_each_of(tensor) + self._experts_in(n) for n in layers]
        return blocks + [unit.on_each_of(tensor) for unit in parts.other_units]

    def shard_of(self, rank: int) -> float:
        """The parameters that it stores."""
        blocks, rest = self.parameters_of(rank)
        experts = sum(self._experts_in(n) for stage in self.stages_of(rank) for n in stage.layers)
        others = sum(blocks) + rest - experts
        return others / self.layout.shards + experts / self.layout.expert_shards

    def _experts_in(self, layer: int) -> float:
        return self.anatomy.experts[layer] / (self.layout.tensor * self.layout.expert)
