"""What apps.plan does."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from bytelatent.config.budgets import position_of, with_steps_for_tokens
from bytelatent.config.keys import flatten
from bytelatent.config.layouts import (
    Changes,
    arrange,
    changed,
    describe,
    divisors,
    splits_of,
    try_to_arrange,
)
from bytelatent.config.schema import RunConfig
from bytelatent.core.errors import UserError
from bytelatent.data.corpus import config_tokenizer
from bytelatent.planning.config import PlanConfig
from bytelatent.planning.headroom import spend_headroom
from bytelatent.planning.memory import Memory, peak_memory
from bytelatent.planning.setting import Setting
from bytelatent.planning.speed import step_seconds
from bytelatent.run.preflight import complete_model
from bytelatent.run.setting import setting_of

_GIB = 2**30
_USABLE = 0.9  # the rest is for CUDA, NCCL and the allocator's gaps
_KERNELS_SHOWN = 12
_ESTIMATES = ["memory_gib", "memory_by_stage", "fits", "hours", "checkpoint_gib", "layouts"]


def plan(config: RunConfig, settings: PlanConfig) -> None:
    figures = size_up(config, settings)
    if settings.as_json:
        print(json.dumps(figures, indent=2))
    else:
        _show(figures, Console(highlight=False))


def size_up(config: RunConfig, settings: PlanConfig) -> dict[str, Any]:
    ranks, gpu = settings.world_size or config.launcher.ranks, settings.device
    arrangement = arrange(_with_vocabulary(config), ranks)
    config = with_steps_for_tokens(arrangement.config, ranks, position_of(arrangement.config))
    setting = setting_of(arrangement)
    setting = spend_headroom(setting, gpu.memory_gib * _GIB)
    parts, data = setting.anatomy, config.data
    tokens = data.rows_in(config.steps) * data.seq_len
    memory = [peak_memory(setting, rank) for rank in range(setting.layout.pipeline)]
    peak, flops = max(map(_total_gib, memory)), tokens * parts.flops_per_token
    other_flops = tokens * sum(each.other_flops(setting) for each in setting.estimates)
    figures = {
        "name": config.name,
        "parameters": parts.total,
        "active_parameters": parts.active,
        "steps": config.steps,
        "epochs": config.epochs,
        "tokens": tokens,
        "tokens_per_step": data.rows_per_update * data.seq_len,
        "flops_per_token": parts.flops_per_token,
        "flops": flops,
        "other_flops": other_flops,
        "world_size": ranks,
        "mesh": vars(setting.layout) | {"shards": setting.layout.shards},
        "layout": str(setting.layout),
        "pipeline": str(setting.pipeline) if setting.layout.pipeline > 1 else None,
        "gpu": settings.gpu,
        "gpu_memory_gib": gpu.memory_gib,
        "mfu": settings.mfu,
        "memory_gib": peak,
        "memory_by_stage": [{kind: n / _GIB for kind, n in each.items()} for each in memory],
        "fits": peak <= _USABLE * gpu.memory_gib,
        "hours": (flops + other_flops) / (ranks * gpu.teraflops * 1e12 * settings.mfu) / 3600,
        "checkpoint_gib": parts.total * (setting.weight_bytes + setting.moment_bytes) / _GIB,
        "layouts": _ranked(config, ranks, settings) if settings.layouts else None,
        "estimates": _ESTIMATES,
    }
    if settings.emulate:
        from bytelatent.commands.emulated_updates import emulate  # It imports the whole trainer.

        emulated = emulate(config, emulated_rank(config, setting), ranks, gpu)
        emulated["fits"] = emulated["peak_bytes"] / _GIB <= _USABLE * gpu.memory_gib
        figures["emulated"] = emulated
    return figures


def emulated_rank(config: RunConfig, setting: Setting) -> int:
    """The first rank of the pipeline rank that has the highest estimate."""
    pipeline = setting.pipeline
    if config.objective.may_have_reference:
        # The last stage hands the scores to all others, so only it can do without them.
        chosen = pipeline.rank_of(len(pipeline.stages) - 1)
    else:
        chosen = max(range(pipeline.ranks), key=lambda n: _total_gib(peak_memory(setting, n)))
    return chosen * setting.layout.ranks // pipeline.ranks


def _with_vocabulary(config: RunConfig) -> RunConfig:
    if size := config.model.vocab_size:
        model = config.model.completed(size, config.data.seq_len)
        return config.model_copy(update={"model": model})
    try:
        tokenizer = config_tokenizer(config.data.tokenizer)
    except UserError as error:
        raise UserError(f"{error}\nTo plan without the tokenizer, set model.vocab_size.") from None
    return config.model_copy(update={"model": complete_model(config, tokenizer)})


def _total_gib(memory: Memory) -> float:
    return sum(memory.values()) / _GIB


def _ranked(config: RunConfig, ranks: int, settings: PlanConfig) -> list[dict[str, Any]]:
    """For each way to split the ranks, its fastest setting that fits."""
    gpu, best = settings.device, []
    for split in splits_of(ranks):
        timed = [(step_seconds(s, gpu), s, changes) for s, changes in _tried(config, ranks, split)]
        for seconds, lean, changes in sorted(timed, key=lambda each: each[0]):
            setting = spend_headroom(lean, gpu.memory_gib * _GIB)
            ends = {0, min(1, setting.layout.pipeline - 1), setting.layout.pipeline - 1}
            peak = max(_total_gib(peak_memory(setting, rank)) for rank in ends)
            if peak <= _USABLE * gpu.memory_gib:
                best.append((seconds, peak, str(setting.layout), describe(changes)))
                break
    best.sort()
    return [
        {"layout": name, "overrides": text, "memory_gib": peak, "relative_time": time / best[0][0]}
        for time, peak, name, text in best[: settings.layouts]
    ]


def _tried(config: RunConfig, ranks: int, split: Changes) -> Iterator[tuple[Setting, Changes]]:
    """With the same global batch, so that the run learns the same."""
    rows = config.data.rows_per_update
    fixed = dict.fromkeys(("ulysses_size", "layers_per_stage", "stage_layers", "recompute_layers"))
    fixed_keys = {f"distributed.{key}": None for key in fixed}
    sizes = [size for size in divisors(rows) if size <= 16]
    for size, (selective, full) in product(sizes, [(False, False), (True, False), (False, True)]):
        wanted = {
            **split,
            **fixed_keys,
            "distributed.selective_activation_checkpointing": selective,
            "distributed.full_activation_checkpointing": full,
            "data.batch_size": size,
        }
        with suppress(UserError):
            arrangement = try_to_arrange(changed(config, wanted), ranks)
            if arrangement.config.data.batch_size == size:
                changes = {key: new for key, new in wanted.items() if new != flatten(config)[key]}
                yield setting_of(arrangement), changes | {"data.global_batch_size": rows}


def _show(figures: dict[str, Any], console: Console) -> None:
    verdict = "fits" if figures["fits"] else "does NOT fit (layouts=5 lists those that do)"
    is_sparse = figures["active_parameters"] != figures["parameters"]
    active = ", of which {active_parameters:,} are active for a token" if is_sparse else ""
    lines = {
        "Parameters": "{parameters:,}" + active,
        "Tokens": "{tokens:,}, {tokens_per_step:,} in each of {steps:,} steps",
        "Note": "epochs={epochs:g} needs the data, so steps stands in" if figures["epochs"] else "",
        "FLOPs": "{flops:.3g}, {flops_per_token:.4g} for a token",
        "Other models": "{other_flops:.3g} FLOPs more" if figures["other_flops"] else "",
        "Layout": "{layout}, on {world_size} x {gpu}",
        "Pipeline": "{pipeline}" if figures["pipeline"] else "",
        "Time (estimate)": "{hours:,.1f} hours, at an assumed MFU of {mfu:.0%}",
        "Checkpoint (estimate)": "{checkpoint_gib:,.1f} GiB",
        "Memory (estimate)": "{memory_gib:,.1f} of {gpu_memory_gib:g} GiB on a GPU: it " + verdict,
    }
    summary = Table(title=Text(figures["name"]), title_justify="left", show_header=False, box=None)
    for label, line in lines.items():
        if line:
            summary.add_row(label, Text(line.format(**figures)))
    # With a word on each line, the headings fit 80 columns uncut.
    kinds = ["pipeline rank", *figures["memory_by_stage"][0], "total"]
    headings = [kind.replace(" ", "\n") for kind in kinds]
    memory = Table(*headings, title="Estimated GiB at the peak", box=None, pad_edge=False)
    for rank, sizes in enumerate(figures["memory_by_stage"]):
        memory.add_row(str(rank), *(f"{n:,.2f}" for n in [*sizes.values(), sum(sizes.values())]))
    console.print(summary, "", memory)
    if "emulated" in figures:
        _show_emulated(figures["emulated"], console)
    if figures["layouts"] is None:
        return
    console.print(
        f"\n{'Layouts that fit, by estimate:' if figures['layouts'] else 'No layout fits.'}"
    )
    for each in figures["layouts"]:
        line = "  {relative_time:.2f}x the time, {memory_gib:.1f} GiB: {layout}\n      {overrides}"
        console.print(line.format(**each), markup=False, soft_wrap=True)


def _show_emulated(counts: dict[str, Any], console: Console) -> None:
    verdict = "fits" if counts["fits"] else "does NOT fit"
    collectives = [f"{kind} {n / 1e9:,.2f}" for kind, n in counts["bytes_by_collective"].items()]
    sync_sites = [f"{site} ({n})" for site, n in counts["sync_sites"].items()]
    lines = {
        "Peak memory": f"{counts['peak_bytes'] / _GIB:,.2f} GiB: it {verdict}",
        "Matmuls": f"{counts['matmul_flops'] / 1e12:,.2f} TFLOP, outside attention and experts",
        "Attention": ", ".join(counts["attention"]) or "no fused kernel",
        "Other kernels": f"{counts['other_bytes'] / 1e9:,.2f} GB read and written",
        "Launches": f"{counts['launches']:,}",
        "Collectives": "\n".join([f"{counts['collective_bytes'] / 1e9:,.2f} GB", *collectives]),
        "Host syncs": "\n".join([f"{counts['host_syncs']:,}", *sync_sites]),
        "Compilations": f"{counts['compilations']:,}",
    }
    summary = Table(show_header=False, box=None)
    summary.add_column(no_wrap=True)
    summary.add_column(overflow="fold")
    for label, line in lines.items():
        summary.add_row(label, Text(line))
    kernels = Table(box=None)
    kernels.add_column("GB", justify="right", min_width=8)
    kernels.add_column("The other kernels that move the most", overflow="fold")
    for name, moved in list(counts["bytes_by_kernel"].items())[:_KERNELS_SHOWN]:
        kernels.add_row(f"{moved / 1e9:,.2f}", Text(name))
    console.print(
        f"\nOne update of rank {counts['rank']} on the emulated GPU (counts, not timings):"
    )
    console.print(summary, "", kernels)
