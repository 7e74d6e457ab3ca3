"""Fits a run to a number of ranks, or refuses it with the nearest layouts that would work."""

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeVar

from bytelatent.config.keys import flatten
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.core.schema import Section
from bytelatent.generation.config import GeneratorConfig
from bytelatent.models.config import ModelConfig
from bytelatent.objectives.config import Online
from bytelatent.parallel.config import DistributedConfig
from bytelatent.parallel.layout import Layout
from bytelatent.parallel.stages import Pipeline, plan_pipeline

# Dotted key -> value. `RANKS` stands for the size of the job.
Changes = Mapping[str, Any]
Config = TypeVar("Config", bound=Section)
RANKS = "ranks"
_SUGGESTIONS = 3
_MODEL_AXES = ("distributed.tp_size", "distributed.pp_size")
_RESETS = [
    {f"distributed.{key}": DistributedConfig.model_fields[key].default for key in keys}
    for keys in (
        *([], ["dp_replicate"], ["ulysses_size"], ["pp_schedule"]),
        ["layers_per_stage", "stage_layers"],
        ["dp_replicate", "ulysses_size", "pp_schedule", "layers_per_stage", "stage_layers"],
    )
]


@dataclass(frozen=True)
class Arrangement:
    config: RunConfig
    """With the global batch fixed."""
    layout: Layout
    pipeline: Pipeline


def arrange(config: RunConfig, ranks: int) -> Arrangement:
    try:
        return try_to_arrange(config, ranks)
    except UserError as error:
        lines = [f"  {describe(changes)}" for changes in nearest_layouts(config, ranks)]
        heading = ["The nearest layouts that would work:"] if lines else []
        raise UserError("\n".join([str(error), *heading, *lines])) from None


def try_to_arrange(config: RunConfig, ranks: int) -> Arrangement:
    layout = _lay_out(config.distributed, config.model, ranks)
    _check_pieces(config, layout)
    data = config.data.for_ranks(layout.data)
    rows = data.rows_per_update * config.objective.rows_per_record
    microbatches = rows // (layout.data * data.batch_size)
    pipeline = plan_pipeline(config.distributed, config.model.n_layers, microbatches)
    for early in range(data.ramp_up.rows, rows, data.ramp_up.rows) if data.ramp_up else ():
        fewer = early // (layout.data * data.batch_size)
        if (
            plan_pipeline(config.distributed, config.model.n_layers, fewer).schedule
            != pipeline.schedule
        ):
            raise UserError(f"data.ramp_up.rows is too few for the schedule {pipeline.schedule}.")
    _check_inference(config, ranks)
    return Arrangement(config.model_copy(update={"data": data}), layout, pipeline)


def _lay_out(config: DistributedConfig, model: ModelConfig, ranks: int) -> Layout:
    sizes = {key: getattr(config, key) for key in ("tp_size", "pp_size", "cp_size")}
    data, left_over = divmod(ranks, math.prod(sizes.values()))
    if left_over:
        asked = " x ".join(f"distributed.{key}={size}" for key, size in sizes.items() if size > 1)
        raise UserError(f"{asked} does not divide the {ranks} rank(s) of this job.")
    holders = data * config.cp_size
    if holders % config.dp_replicate:
        raise UserError(
            f"distributed.dp_replicate={config.dp_replicate} does not divide the {holders} "
            "rank(s) that share out the data."
        )
    model.check_tensor_split(config.tp_size, "distributed.tp_size")
    model.check_mixers_allow("pipeline", config.pp_size, "distributed.pp_size")
    model.check_mixers_allow("context", config.cp_size, "distributed.cp_size")
    heads, kv_heads = model.n_heads // config.tp_size, model.kv_heads // config.tp_size
    ulysses = config.ulysses_size if config.cp_size > 1 else 1
    ulysses = ulysses or math.gcd(config.cp_size, kv_heads)
    if config.cp_size % ulysses or heads % ulysses:
        raise UserError(
            f"distributed.ulysses_size={ulysses} must divide both distributed.cp_size="
            f"{config.cp_size} and the {heads} heads that each tensor rank has."
        )
    copies = holders if config.fsdp_type == "no_shard" else config.dp_replicate
    model.check_expert_split(config.ep_size, holders, "distributed.ep_size")
    if max(pair := (config.ep_size, holders // copies)) % min(pair):
        raise UserError(
            f"Of distributed.ep_size={config.ep_size} and the {holders // copies} ranks that shard "
            "a copy of the model, one must divide the other."
        )
    ring = config.cp_size // ulysses
    return Layout(config.pp_size, data, ring, ulysses, config.tp_size, copies, config.ep_size)


def _check_pieces(config: RunConfig, layout: Layout) -> None:
    if config.data.seq_len % (pieces := layout.pieces):
        raise UserError(
            f"Tensor and context parallelism cut each row into {pieces} equal pieces here, "
            f"which data.seq_len={config.data.seq_len} does not allow."
        )
    diffusion = config.model.diffusion
    if (diffusion or config.model.blt) and layout.pipeline * layout.context > 1:
        kind = "Block diffusion" if diffusion else "A BLT"
        raise UserError(f"{kind} has neither pipeline nor context parallelism.")
    if diffusion and diffusion.canvas_length % pieces:
        raise UserError(
            f"distributed.tp_size={pieces} does not divide "
            f"model.diffusion.canvas_length={diffusion.canvas_length}."
        )
    if config.lora.quantize:
        model, blocks = config.model, config.lora.block_size * layout.tensor
        uncut = [model.dim, *([model.mla.kv_rank, model.mla.query_rank or 0] if model.mla else [])]
        widths = [width * layout.tensor for width in uncut]
        widths += [model.n_heads * model.of_layer(n).value_width for n in range(model.n_layers)]
        widths += model.hidden_widths
        if any(width % blocks for width in widths):
            raise UserError(
                f"lora.block_size={config.lora.block_size} must divide the inputs of every matrix "
                "on each tensor rank. Lower it."
            )
    if config.lora.local_layers and layout.tensor > 1:
        raise UserError("LU-LoRA's rule needs whole matrices, so it has no tensor parallelism.")
    if layout.ring > 1 and config.model.attn_impl == "xformers":
        raise UserError("Ring attention does not run on xformers. Set model.attn_impl=auto.")


def _check_inference(config: RunConfig, ranks: int) -> None:
    if config.eval.enabled:
        evaluators = config.async_eval_gpus or ranks
        config.eval.generator.check_layout(config.model, evaluators, "eval.generator.")
    if isinstance(config.objective, Online):
        rollout = config.objective.rollout
        holding = GeneratorConfig.among(rollout)
        holding.check_layout(config.model, rollout.gpus or ranks, "objective.rollout.")
        if config.objective.reward.model:
            holding.check_layout(config.model, ranks, "objective.rollout.")


def nearest_layouts(config: RunConfig, ranks: int) -> list[Changes]:
    """They change the fewest keys, by the least. None changes what the run learns."""
    now, found = flatten(config) | {RANKS: ranks}, list[Changes]()

    def distance(changes: Changes) -> tuple[int, float]:
        sizes = [key for key in changes if key.endswith(("p_size", "batch_size", RANKS))]
        return len(changes), sum(abs(math.log(changes[key] / now[key])) for key in sizes)

    def fit_experts(wanted: dict[str, Any], section: str, holders: int) -> None:
        experts, key = config.model.moe.n_experts if config.model.moe else 1, f"{section}.ep_size"
        wanted[key] = math.gcd(now[key], holders, experts)

    def candidate(sizes: dict[str, Any], *others: dict[str, Any]) -> Changes:
        wanted = dict(ChainMap(sizes, *others))
        job = sizes.get(RANKS, ranks)
        for section in ("eval.generator", "objective.rollout"):
            if (key := f"{section}.tp_size") in now:
                holders = now.get(f"{section}.gpus", config.async_eval_gpus) or job
                wanted[key] = math.gcd(now[key], holders, config.model.kv_heads)
                fit_experts(wanted, section, holders // wanted[key])
        model_ranks = (wanted.get(key, now[key]) for key in _MODEL_AXES)
        fit_experts(wanted, "distributed", job // math.prod(model_ranks))
        return {key: value for key, value in wanted.items() if value != now[key]}

    choices = product(_other_sizes(config, ranks), _RESETS, _other_microbatches(config))
    candidates = [candidate(*choice) for choice in choices]
    for changes in sorted(candidates, key=distance):
        if len(found) < _SUGGESTIONS and not any(each.items() <= changes.items() for each in found):
            with suppress(UserError):
                try_to_arrange(changed(config, changes), changes.get(RANKS, ranks))
                found.append(changes)
    return found


def _other_sizes(run: RunConfig, ranks: int) -> Iterator[dict[str, Any]]:
    yield from splits_of(ranks)
    config = run.distributed
    unit = config.tp_size * config.pp_size * config.cp_size * config.dp_replicate
    near = {ranks // unit, ranks // unit + 1, 2 ** max(0, (ranks // unit).bit_length() - 1)}
    yield from ({RANKS: count * unit} for count in sorted(near - {0}))
    # Data parallelism alone can always work on this many.
    fewer = max(n for n in divisors(run.data.global_batch_size or ranks) if n <= ranks)
    yield from ({RANKS: fewer} | split for split in splits_of(fewer))


def splits_of(ranks: int) -> Iterator[dict[str, Any]]:
    for tensor in divisors(ranks):
        for pipeline in divisors(ranks // tensor):
            for context in divisors(ranks // tensor // pipeline):
                sizes = {"tp_size": tensor, "pp_size": pipeline, "cp_size": context}
                yield {f"distributed.{key}": size for key, size in sizes.items()}


def _other_microbatches(config: RunConfig) -> list[dict[str, Any]]:
    """With no global batch of its own, a run would learn from other rows."""
    size = config.data.batch_size
    sizes = {size, max(1, size // 2), 1} if config.data.global_batch_size else {size}
    return [{"data.batch_size": each} for each in sorted(sizes)]


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def changed(config: Config, changes: Changes) -> Config:
    """Without validating the result."""
    for key, value in changes.items():
        name, _, inner = key.partition(".")
        if key != RANKS:
            value = changed(getattr(config, name), {inner: value}) if inner else value
            config = config.model_copy(update={name: value})
    return config


def describe(changes: Changes) -> str:
    """As overrides."""

    def spelt(key: str, value: Any) -> str:
        if key == RANKS:
            return f"on {value} rank(s) (launcher.nodes x launcher.gpus_per_node)"
        return f"{key}={'null' if value is None else str(value).lower()}"

    return " ".join(spelt(*change) for change in sorted(changes.items()))
