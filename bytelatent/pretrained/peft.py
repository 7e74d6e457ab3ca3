"""PEFT's format for LoRA adapters, both ways."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from bytelatent.core.errors import UserError
from bytelatent.core.files import write_json
from bytelatent.hf.families import FAMILIES
from bytelatent.hf.files import PEFT_SETTINGS, PEFT_WEIGHTS
from bytelatent.hf.settings import write_settings
from bytelatent.hf.weights import Stack, stacks
from bytelatent.models.config import ModelConfig
from bytelatent.pretrained.adapters import Adapters, LowRank
from bytelatent.pretrained.base import Pretrained

logger = logging.getLogger(__name__)

_PREFIX = "base_model.model."
_HEAD = "lm_head.weight"
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
)


def _stacks_of(model: ModelConfig) -> list[Stack]:
    if model.heads == "both":
        model = model.model_copy(update={"heads": "vocabulary"})
    return list(stacks(FAMILIES[write_settings(model)["model_type"]], model))


def read_peft(
    settings: Mapping[str, Any], path: Path, model: ModelConfig, base: Pretrained
) -> Adapters:
    # These change the base model when the adapter is made.
    start = settings.get("init_lora_weights")
    changes_base = isinstance(start, str) and start.lower().startswith(
        ("pissa", "olora", "loftq", "corda")
    )
    odd = [key for key in _UNSUPPORTED if settings.get(key)] + ["init_lora_weights"] * changes_base
    if settings.get("peft_type") != "LORA" or odd:
        key = odd[0] if odd else "peft_type"
        raise UserError(
            f"{path.parent} has {key}={settings.get(key)}. Only plain LoRA is supported."
        )
    try:
        theirs = {name.removeprefix(_PREFIX): t.float() for name, t in load_file(path).items()}
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is cut short or is not a safetensors file ({error}).") from None
    low_rank, replaced = dict[str, LowRank](), dict[str, Tensor]()
    for stack in _stacks_of(model):
        module = stack.name.removesuffix(".weight")
        if (tensor := theirs.pop(stack.name, None)) is not None and list(
            tensor.shape
        ) == stack.shape:
            replaced |= _unstacked(stack, tensor)
        elif tensor is not None:
            raise _misfit(path, stack.name, base)
        a, b = (theirs.pop(f"{module}.lora_{letter}.weight", None) for letter in "AB")
        if a is None or b is None:
            continue
        rows = _with_columns(stack, len(a))
        if [*b.shape, a.shape[-1]] != [*rows.shape, next(iter(stack.parts.values()))[1]]:
            raise _misfit(path, module, base)
        scale = _alpha_of(module, settings) / len(a) ** (0.5 if settings.get("use_rslora") else 1)
        low_rank |= {name: LowRank(a, part, scale) for name, part in _unstacked(rows, b).items()}
    head, embedding = theirs.pop(_HEAD, None), replaced.get("embedding.weight")
    if model.ties_head and not (head is embedding is None or _are_equal(head, embedding)):
        raise UserError(f"{path} trains a tied embedding and head apart, which is not supported.")
    if any(".experts." in name for name in theirs):
        raise UserError(f"{path} adapts experts, which is not read. Merge it with PEFT first.")
    if theirs:
        raise _misfit(path, min(theirs), base)
    return Adapters(model, base, low_rank, replaced, {})


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    return first is not None and second is not None and torch.equal(first, second)


def _misfit(path: Path, name: str, base: Pretrained) -> UserError:
    return UserError(f"{path} has {name}, which does not fit {base.origin}. Check its base model.")


def _alpha_of(module: str, settings: Mapping[str, Any]) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(own, settings.get("lora_alpha", 8))


def _with_columns(stack: Stack, columns: int) -> Stack:
    """The stack of its parts' second matrices."""
    parts = {name: torch.Size([shape[0], columns]) for name, shape in stack.parts.items()}
    return replace(stack, parts=parts, transposed=False)


def _unstacked(stack: Stack, tensor: Tensor) -> dict[str, Tensor]:
    return {
        name: stack.read(tensor, name, tuple(slice(0, size) for size in shape))
        for name, shape in stack.parts.items()
    }


def write_peft(adapters: Adapters, folder: Path, dtype: torch.dtype) -> None:
    model, tensors, ranks, alphas = adapters.model, dict[str, Tensor](), {}, {}
    layout = _stacks_of(model)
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
    if model.ties_head and "embedding.weight" in adapters.replaced:
        tensors[_HEAD] = adapters.replaced["embedding.weight"]
    stored = {
        _PREFIX + name: tensor.to(dtype, copy=True).contiguous() for name, tensor in tensors.items()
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
    return a, _with_columns(stack, len(a)).join(parts), scale
