"""A run, as far as its size depends on it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from torch import nn

from bytelatent.core.roles import parameter_roles
from bytelatent.data.config import DataConfig
from bytelatent.models.building import on_meta
from bytelatent.models.config import ModelConfig
from bytelatent.models.flops import count_active
from bytelatent.models.stage import Stage
from bytelatent.objectives.config import ObjectiveConfig
from bytelatent.optim.config import OptimConfig
from bytelatent.parallel.config import DistributedConfig
from bytelatent.parallel.layout import Layout
from bytelatent.parallel.stages import Pipeline
from bytelatent.planning.estimates import Estimate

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
    """Without their stacks of matrices. Those that predict further tokens come last."""
    stacks: list[int]
    """Each block's, which the expert axis splits too."""
    vocabulary: Count
    """The embedding's, which are as many as the head's."""
    opening: Count
    """The rest of what comes before the first block."""
    closing: Count
    other_units: list[Count]
    """The blocks that a network has besides the decoder's own."""
    other_tables: list[Count]
    """Its tables besides the embedding, where each is a unit of its own."""
    total: int
    hidden: int
    in_tables: int
    active: int
    flops_per_token: float


def anatomy(model: ModelConfig, length: int) -> Anatomy:
    return _anatomy(model.model_dump_json(), length)


@cache
def _anatomy(model: str, length: int) -> Anatomy:
    decoder = on_meta(ModelConfig.model_validate_json(model))
    roles = {decoder.get_parameter(name): role for name, role in parameter_roles(decoder).items()}
    split = _split_parameters(decoder)

    def count(parameters: Iterable[nn.Parameter]) -> Count:
        each = (Count(cut=p.numel()) if p in split else Count(copied=p.numel()) for p in parameters)
        return sum(each, Count())

    blocks = [unit.module for unit in decoder.units if unit.layer is not None]
    others = [unit for unit in decoder.units if unit.layer is None and not unit.is_only_trained]
    later = [unit.module for unit in decoder.units if unit.is_only_trained]
    closing = {*decoder.norm.parameters(), *decoder.parameters(recurse=False)}
    if decoder.mtp is not None and not later:
        closing |= set(decoder.mtp.parameters())
    heads = filter(None, [decoder.output, decoder.score])
    elsewhere = [decoder.embedding, *heads, *(unit.module for unit in decoder.units)]
    counted = closing | {each for module in elsewhere for each in module.parameters()}
    return Anatomy(
        blocks=[
            count(p for p in each.parameters() if not roles[p].is_stack) for each in blocks + later
        ],
        stacks=[
            sum(p.numel() for p in each.parameters() if roles[p].is_stack)
            for each in blocks + later
        ],
        vocabulary=count(decoder.embedding.parameters()),
        opening=count(p for p in decoder.parameters() if p.requires_grad and p not in counted),
        closing=count(closing),
        other_units=[count(unit.module.parameters()) for unit in others if not unit.is_table],
        other_tables=[count(unit.module.parameters()) for unit in others if unit.is_table],
        total=sum(parameter.numel() for parameter in decoder.parameters()),
        hidden=sum(p.numel() for p, role in roles.items() if role.kind == "hidden"),
        in_tables=sum(p.numel() for p, role in roles.items() if role.kind == "embedding"),
        active=count_active(decoder, decoder.config),
        flops_per_token=decoder.flops_per_token(length),
    )


def _split_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Those that tensor parallelism splits."""
    return {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if name in getattr(module, "shard_dims", {})
    }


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
    estimates: Sequence[Estimate] = ()
    """Of what the run's features add."""

    @property
    def value_bytes(self) -> int:
        return BYTES[self.distributed.precision_on("cuda" if self.on_gpu else "cpu")]

    @property
    def weight_bytes(self) -> int:
        """Of a parameter in fp32, with its running average."""
        return 8 if self.optim.average.decay else 4

    @property
    def moment_bytes(self) -> float:
        """For the mean parameter. Muon and the sparse Adagrad have one moment, and AdamW two."""
        optim, parts = self.optim, self.anatomy
        by_role = {"hidden": optim.name, "embedding": optim.name} | optim.optimizers_by_role
        with_one = parts.hidden * (by_role["hidden"] == "muon")
        with_one += parts.in_tables * (by_role["embedding"] == "sparse_adagrad")
        saved = with_one / parts.total
        return (2 - saved) * BYTES[self.optim.moments_dtype]

    @property
    def tokens(self) -> float:
        """Of one microbatch, on one context rank."""
        added = self.model.network.appended_tokens + self.objective.appended_tokens
        return self.data.batch_size * (self.data.seq_len + added) / self.layout.context

    @property
    def scored_tokens(self) -> float:
        """The most of those that reach the head."""
        if (in_a_row := self.objective.most_scored_tokens) is None:
            return self.tokens
        return self.data.batch_size * in_a_row / self.layout.context

    @property
    def stream_bytes(self) -> float:
        """Of one rank's residual stream."""
        return self.tokens * self.model.dim * self.value_bytes / self.layout.tensor

    def stages_of(self, rank: int) -> list[Stage]:
        return list(self.pipeline.stages_of(rank).values())

    def parameters_of(self, rank: int) -> tuple[list[float], float]:
        """Of each FSDP unit that a pipeline rank has, and of the rest, before FSDP shards them."""
        stages, parts, tensor = self.stages_of(rank), self.anatomy, self.layout.tensor
        is_first, is_last = any(s.is_first for s in stages), any(s.is_last for s in stages)
        rest = [parts.opening] * is_first + [parts.closing] * is_last
        has_embedding = is_first or (is_last and self.model.embeds_at_both_ends)
        tables = has_embedding + (is_last and not self.model.weight_tying)
        units = self.blocks_of(rank) + [each.on_each_of(tensor) for each in parts.other_tables]
        return units, sum(rest + [parts.vocabulary] * tables, Count()).on_each_of(tensor)

    def blocks_of(self, rank: int) -> list[float]:
        """The parameters of each."""
        parts, tensor = self.anatomy, self.layout.tensor
        layers = self._layers_of(rank)
        blocks = [parts.blocks[n].on_each_of(tensor) + self._stacks_in(n) for n in layers]
        return blocks + [unit.on_each_of(tensor) for unit in parts.other_units]

    def shard_of(self, rank: int) -> float:
        """The parameters that it stores."""
        blocks, rest = self.parameters_of(rank)
        stacks = sum(self._stacks_in(n) for n in self._layers_of(rank))
        others = sum(blocks) + rest - stacks
        return others / self.layout.shards + stacks / self.layout.expert_shards

    def _layers_of(self, rank: int) -> list[int]:
        stages, model = self.stages_of(rank), self.model
        later = model.mtp.layers_after(model.n_layers - 1) if any(s.is_last for s in stages) else []
        return [layer for stage in stages for layer in stage.layers] + later

    def _stacks_in(self, layer: int) -> float:
        return self.anatomy.stacks[layer] / (self.layout.tensor * self.layout.expert)
