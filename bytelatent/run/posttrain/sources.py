"""Builds the batch sources of post-training."""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bytelatent.core.protocols import BatchSource, Executor
from bytelatent.data.examples.loader import Collator, Cursor, PlannedRows
from bytelatent.models.building import on_meta
from bytelatent.models.decoder import Decoder
from bytelatent.models.lora.adapters import adapt
from bytelatent.models.lora.config import LoraConfig
from bytelatent.objectives.next_token import NextToken
from bytelatent.objectives.online_config import Online
from bytelatent.parallel.device import device_name
from bytelatent.parallel.world import World
from bytelatent.posttrain.parts import build_judge, completer_of
from bytelatent.posttrain.reference import cached_scorer, log_probs, scored_by
from bytelatent.posttrain.rollouts import Rollouts
from bytelatent.pretrained.references import reference_of
from bytelatent.pretrained.starting import fill_from, load_adapters
from bytelatent.run.feature import SourceMaker
from bytelatent.run.models import build_executor, materialize
from bytelatent.run.posttrain.samplers import build_sampler
from bytelatent.run.preflight import Preflight
from bytelatent.system.files import cache_dir

_FLEX_BLOCK = 128


def prepare_source(run: Preflight, world: World) -> SourceMaker:
    """Checks what it can now, before the policy takes memory."""
    assert run.plan is not None
    config, objective = run.config, run.config.objective
    with world.together():
        saved = run.resumes.data_state() if run.resumes else None
        cursor = Cursor(run.plan, saved, config.resume.accept_changes)
    collate = _collator(run, world)
    if isinstance(objective, Online):
        judge = build_judge(objective, run.reward, world)

        def rollouts(model: Decoder, policy: Executor) -> BatchSource:
            reference = build_reference(run, world) if objective.needs_reference else None
            sampler = build_sampler(run, objective.rollout, model, world, completer_of(objective))
            source = Rollouts(
                objective, cursor, collate, sampler, judge, policy, reference, world, config.seed
            )
            if saved:
                source.restore(saved)
            return source

        return rollouts
    rows = PlannedRows(cursor, collate, world.data_rank, world.layout.data)
    if not objective.needs_reference:
        return lambda model, policy: rows
    if objective.holds_reference:
        return lambda model, policy: scored_by(
            partial(build_reference(run, world).score_on_device, read=log_probs), rows
        )
    build = partial(build_reference, run, world)
    if not (updates := config.steps - run.manifest.step):
        return lambda model, policy: rows
    # Later epochs have the first one's rows. A rollback passes over rows, and so may reach any.
    count = min(len(run.plan), cursor.rows + updates * config.data.rows_per_update)
    count = len(run.plan) if config.optim.spikes.max_rollbacks else count
    scorer = cached_scorer(rows, count, build, _reference_cache(run, count, world), world)
    return lambda model, policy: scored_by(scorer, rows)


def build_reference(run: Preflight, world: World) -> Executor:
    """In the policy's layout, and as small as the policy if that is quantized."""
    with world.together():
        reference = reference_of(run.manifest)
    lora = run.config.lora
    lora = lora.model_copy(update={"local_layers": 0}) if lora.quantize else LoraConfig()
    model = on_meta(reference.model)
    adapt(model, lora)
    materialize(model.requires_grad_(False), run, world)
    with world.together():
        if run.fills_weights:
            fill_from(model, list(model.state_dict()), reference.base, run.config.seed, lora)
        if reference.low_rank:
            load_adapters(model, reference, lora)
    return build_executor(model, NextToken(), run, world)


def _collator(run: Preflight, world: World) -> Collator:
    config, model, layout = run.config, run.manifest.model, world.layout
    collate = Collator(config.data, layout.pieces, is_uniform=layout.pipeline > 1)
    if world.device.type != "cuda":
        return collate
    # On a GPU attention under a mask is compiled, so every microbatch should take the same graph.
    has_branches = config.objective.has_pairs or config.objective.appended_tokens > 0
    has_window = any(map(model.window_of, range(model.n_layers)))
    has_mask = (
        has_branches or has_window or model.network.has_own_mask or not model.has_plain_scores
    )
    # FlexAttention's mask has blocks of 128, and the compiler takes 1 block as a case of its own.
    shortest = _FLEX_BLOCK + 1 if has_mask and config.data.seq_len > _FLEX_BLOCK else 1
    return replace(collate, shortest=shortest, always_has_segments=config.data.packing)


def _reference_cache(run: Preflight, rows: int, world: World) -> Path:
    """Named for all that decides the scores to the last bit. A sweep of beta or lr shares it."""
    assert run.plan and run.manifest.reference
    facts: list[Any] = [run.manifest.reference.fingerprint, run.plan.fingerprint]
    facts += [run.manifest.model.architecture()]
    facts += [run.config.model.init_base_std, run.config.model.init_depth_scaled]
    facts += [run.config.model.mup_base_dim, run.config.lora.quantize, run.config.lora.block_size]
    data = run.config.data
    facts += [rows, run.plan.order_settings, data.rows_per_update, data.batch_size]
    facts += [data.pad_to_multiple, world.layout, run.config.model.attn_impl]
    facts += [run.config.distributed.model_dump(exclude={"timeout_minutes"})]
    facts += [torch.__version__, device_name(world.device)]
    return cache_dir("references") / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.f32"
