"""Fits a run to a number of ranks, or refuses it with the nearest layouts that would work."""

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeVar

from bytelatent.config.keys import flatten
from bytelatent.config.refusals import check_fits_layout
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.core.inference import InferenceConfig
from bytelatent.core.schema import Section
from bytelatent.generation.config import GeneratorConfig
from bytelatent.models.config import ModelConfig
from bytelatent.models.split_checks import (
    check_expert_split,
    check_mixers_allow,
    check_mixers_divide,
    check_tensor_split,
)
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
    check_fits_layout(config, layout)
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
    check_tensor_split(model, config.tp_size, "distributed.tp_size")
    check_mixers_allow(model, "pipeline", config.pp_size, "distributed.pp_size")
    check_mixers_allow(model, "context", config.cp_size, "distributed.cp_size")
    check_mixers_divide(
        model, config.tp_size * config.cp_size, "distributed.tp_size x distributed.cp_size"
    )
    heads, kv_heads = model.n_heads // config.tp_size, model.kv_heads // config.tp_size
    ulysses = config.ulysses_size if config.cp_size > 1 else 1
    ulysses = ulysses or math.gcd(config.cp_size, kv_heads)
    if config.cp_size % ulysses or heads % ulysses:
        raise UserError(
            f"distributed.ulysses_size={ulysses} must divide both distributed.cp_size="
            f"{config.cp_size} and the {heads} heads that each tensor rank has."
        )
    copies = holders if config.fsdp_type == "no_shard" else config.dp_replicate
    check_expert_split(model, config.ep_size, holders, "distributed.ep_size")
    if max(pair := (config.ep_size, holders // copies)) % min(pair):
        raise UserError(
            f"Of distributed.ep_size={config.ep_size} and the {holders // copies} ranks that shard "
            "a copy of the model, one must divide the other."
        )
    ring = config.cp_size // ulysses
    return Layout(config.pp_size, data, ring, ulysses, config.tp_size, copies, config.ep_size)


def _check_inference(config: RunConfig, ranks: int) -> None:
    if config.eval.enabled:
        evaluators = config.async_eval_gpus or ranks
        config.eval.generator.check_layout(config.model, evaluators, "eval.generator.")
    for held in config.objective.held_models(ranks):
        GeneratorConfig.among(held.config).check_layout(config.model, held.ranks, f"{held.key}.")


def nearest_layouts(config: RunConfig, ranks: int) -> list[Changes]:
    """They change the fewest keys, by the least. None changes what the run learns."""
    now, found = flatten(config) | {RANKS: ranks}, list[Changes]()

    def distance(changes: Changes) -> tuple[int, float]:
        sizes = [key for key in changes if key.endswith(("p_size", "batch_size", RANKS))]
        return len(changes), sum(abs(math.log(changes[key] / now[key])) for key in sizes)

    def fit_expert_axis(wanted: dict[str, Any], key: str, holders: int) -> None:
        wanted[key] = config.model.fitting_expert_ranks(math.gcd(now[key], holders))

    def candidate(sizes: dict[str, Any], *others: dict[str, Any]) -> Changes:
        wanted = dict(ChainMap(sizes, *others))
        job = sizes.get(RANKS, ranks)
        for prefix, section in config.named_sections():
            if isinstance(section, InferenceConfig):
                holders = now.get(f"{prefix}gpus", config.async_eval_gpus) or job
                tensor = math.gcd(section.tp_size, holders, config.model.kv_heads)
                wanted[f"{prefix}tp_size"] = tensor
                fit_expert_axis(wanted, f"{prefix}ep_size", holders // tensor)
        model_ranks = (wanted.get(key, now[key]) for key in _MODEL_AXES)
        fit_expert_axis(wanted, "distributed.ep_size", job // math.prod(model_ranks))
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
