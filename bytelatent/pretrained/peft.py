"""Writes LoRA adapters in PEFT's format."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from bytelatent.core.errors import UserError
from bytelatent.models.config import ModelConfig
from bytelatent.pretrained.adapters import Adapters, LowRank
from bytelatent.pretrained.hf.families import find_family
from bytelatent.pretrained.hf.family import Family
from bytelatent.pretrained.hf.files import PEFT_SETTINGS, PEFT_WEIGHTS
from bytelatent.pretrained.hf.settings import write_settings
from bytelatent.pretrained.hf.weights import Stack, stacks
from bytelatent.system.files import write_json

logger = logging.getLogger(__name__)

PREFIX = "base_model.model."
_HEAD = "lm_head.weight"


def family_of(model: ModelConfig) -> Family:
    return find_family(_model_type_of(model))


def _model_type_of(model: ModelConfig) -> str:
    return write_settings(_without_critic(model))["model_type"]


def stacks_of(model: ModelConfig) -> list[Stack]:
    return list(stacks(family_of(model), _without_critic(model)))


def _without_critic(model: ModelConfig) -> ModelConfig:
    return model.model_copy(update={"heads": "vocabulary"}) if model.heads == "both" else model


def with_columns(stack: Stack, columns: int) -> Stack:
    """The stack of its parts' second matrices."""
    parts = {name: torch.Size([shape[0], columns]) for name, shape in stack.parts.items()}
    return replace(stack, parts=parts, transposed=False)


def write_peft(adapters: Adapters, folder: Path, dtype: torch.dtype) -> None:
    model, tensors, ranks, alphas = adapters.model, dict[str, Tensor](), {}, {}
    layout = stacks_of(model)
    if adapters.goes_beyond_lora_runs:
        raise UserError("This is a PEFT adapter already. Use it as it is, or merge=true.")
    for name in adapters.replaced:
        if name.endswith(".bias") and name.replace(".bias", ".weight") not in adapters.replaced:
            raise UserError("PEFT's format is not written for trained biases. Use merge=true.")
    if any(".router." in name for name in adapters.replaced):
        raise UserError("PEFT's format is not written for trained routers. Use merge=true.")
    for stack in layout:
        if stack.experts and stack.parts.keys() & {*adapters.replaced, *adapters.low_rank}:
            raise UserError("PEFT's format is not written for trained experts. Use merge=true.")
        if trained := stack.parts.keys() & adapters.replaced.keys():
            if len(trained) < len(stack.parts):
                raise UserError(f"PEFT cannot replace a part of {stack.name}. Use merge=true.")
            tensors[stack.name] = stack.join(adapters.replaced)
        if changes := {n: adapters.low_rank[n] for n in stack.parts if n in adapters.low_rank}:
            if trained:
                raise UserError(f"PEFT cannot both replace and adapt {stack.name}. Use merge=true.")
            module, (a, b, scale) = stack.name.removesuffix(".weight"), _fused(stack, changes)
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            kind = ".".join(module.split(".")[-2:])
            ranks[kind], alphas[kind] = len(a), scale * len(a)
    adapts_out_proj = any(kind.endswith(".out_proj") for kind in ranks)
    if adapts_out_proj and _model_type_of(model) in ("mamba2", "nemotron_h"):
        raise UserError(
            "PEFT refuses an adapter on a Mamba layer's output matrix. "
            "Use merge=true, or train without out in lora.targets."
        )
    if model.ties_head and "embedding.weight" in adapters.replaced:
        tensors[_HEAD] = adapters.replaced["embedding.weight"]
    stored = {
        PREFIX + name: tensor.to(dtype, copy=True).contiguous() for name, tensor in tensors.items()
    }
    save_file(stored, folder / PEFT_WEIGHTS, metadata={"format": "pt"})
    usual, base = min(ranks, key=ranks.__getitem__), adapters.base
    is_theirs = base.manifest is None and base.tokenizer_config is not None
    if not is_theirs or adapters.quantized:
        logger.warning(
            "This adapter belongs on %s, which PEFT must be given as it is.", _describe(adapters)
        )
    replaced_modules = {name.rpartition(".")[0] for name in tensors if ".lora_" not in name}
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if model.heads == "value" else "CAUSAL_LM",
        "base_model_name_or_path": base.origin if base.files() else None,
        "r": ranks[usual],
        "lora_alpha": alphas[usual],
        "target_modules": sorted(ranks),
        "rank_pattern": {kind: rank for kind, rank in ranks.items() if rank != ranks[usual]},
        "alpha_pattern": {kind: alpha for kind, alpha in alphas.items() if alpha != alphas[usual]},
        "modules_to_save": sorted(replaced_modules) or None,
        "fan_in_fan_out": any(stack.transposed for stack in layout),
    }
    write_json(folder / PEFT_SETTINGS, settings)


def _describe(adapters: Adapters) -> str:
    return (adapters.base.origin or "the run's own frozen weights") + " in NF4" * bool(
        adapters.quantized
    )


def _fused(stack: Stack, changes: Mapping[str, LowRank]) -> tuple[Tensor, Tensor, float]:
    """Where they have one matrix for several of ours, its adapter has the sum of our ranks."""
    a, scale, used = torch.cat([each.a for each in changes.values()]), 0.0, 0
    parts = {name: torch.zeros(shape[0], len(a)) for name, shape in stack.parts.items()}
    for name, change in changes.items():
        scale = scale or change.scale
        parts[name][:, used : (used := used + len(change.a))] = change.b * (change.scale / scale)
    return a, with_columns(stack, len(a)).join(parts), scale
