"""Writes a stored model as a folder that transformers loads."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from bytelatent.checkpoint.store import Checkpoint
from bytelatent.checkpoint.tensors import write_tensors
from bytelatent.core.errors import UserError
from bytelatent.core.precision import DTYPES
from bytelatent.core.schema import Precision
from bytelatent.models.building import parameter_shapes
from bytelatent.pretrained.base import Pretrained, Reader
from bytelatent.pretrained.export_folder import UNFINISHED_MARK, writing_folder
from bytelatent.pretrained.hf.families import find_family
from bytelatent.pretrained.hf.family import Family, Settings
from bytelatent.pretrained.hf.files import INDEX, WEIGHTS
from bytelatent.pretrained.hf.reader_limits import unfollowed_settings
from bytelatent.pretrained.hf.reward_export import reward_pad_id, warn_if_read_elsewhere
from bytelatent.pretrained.hf.settings import write_settings
from bytelatent.pretrained.hf.tokenizer_export import QWEN2, export_tokenizer, splits_like_qwen
from bytelatent.pretrained.hf.weights import Stack, stacks, unpack_carried
from bytelatent.pretrained.peft import write_peft
from bytelatent.pretrained.verify import verify
from bytelatent.system.files import write_file, write_json

logger = logging.getLogger(__name__)


def export(
    stored: Pretrained, out: Path, dtype: Precision, shard_bytes: float, check: bool
) -> None:
    """`out` appears only once it is whole, and verified if it can be."""
    if stored.model.heads == "both":
        logger.info("The critic's head is left out.")
        stored = replace(stored, model=stored.model.model_copy(update={"heads": "vocabulary"}))
    settings = write_settings(stored.model)
    mtp, family = stored.model.mtp, find_family(settings["model_type"])
    if mtp.depth and not (mtp.has_blocks and family.draft_links):
        logger.warning(
            "%s has no place for this multi-token prediction, which is left out. The logits are "
            "the same without it, and format=checkpoint keeps it.",
            family.architecture,
        )
        stored = stored.with_mtp(0)
    if dialect := family.dialect:
        for warning in dialect.caveats(settings):
            logger.warning("%s", warning)
    is_qwen2 = settings["model_type"] in QWEN2
    if is_qwen2 and stored.tokenizer_config and not splits_like_qwen(stored.tokenizer):
        stored = _as_llama(stored)
        settings = write_settings(stored.model)
        family = find_family(settings["model_type"])
    for reader, keys in unfollowed_settings(stored.model, settings).items():
        logger.warning(
            "%s does not follow this model's %s: there it fails, or gives other logits.",
            *(reader, ", ".join(keys)),
        )
    with writing_folder(out) as folder:
        name = str(DTYPES[dtype]).removeprefix("torch.")
        outer, carried = _carried(stored, family)
        settings |= (
            outer | _write_tokenizer(stored, folder, settings["model_type"]) | {"dtype": name}
        )
        write_json(folder / "config.json", settings)
        layout = list(stacks(family, stored.model))
        _write_weights(stored, layout, carried, folder, DTYPES[dtype], shard_bytes)
        if check:
            verify(stored, folder, DTYPES[dtype])


def _carried(stored: Pretrained, family: Family) -> tuple[Settings, dict[str, torch.Tensor]]:
    if content := stored.carried():
        return unpack_carried(content)
    blanks = family.dialect.blanks(stored.model) if family.dialect else {}
    return {}, {name: torch.zeros(shape) for name, shape in blanks.items()}


def export_adapters(stored: Pretrained, out: Path, dtype: Precision) -> None:
    """As a folder that PEFT loads on top of the base model."""
    if stored.open_adapters is None:
        raise UserError(f"{stored.origin} has no adapters. Leave out merge=false.")
    if not (network := stored.model.network).has_peft_format:
        raise UserError(
            f"{network.title} has no format in PEFT, so its adapters can only be exported merged. "
            "Leave out merge=false."
        )
    adapters = stored.open_adapters()
    rope = {"rope_theta", "rope_scaling", "full_layers"}
    if adapters.base.model.model_dump(include=rope) != stored.model.model_dump(include=rope):
        raise UserError(
            "This run has changed its base's RoPE, which adapters cannot carry. "
            "Leave out merge=false."
        )
    with writing_folder(out) as folder:
        write_peft(adapters, folder, DTYPES[dtype])
        _write_tokenizer(stored, folder)


def export_checkpoint(stored: Pretrained, out: Path) -> None:
    """In our own format, which holds any model, with neither an optimizer nor a data position."""
    if stored.manifest is None:
        raise UserError("format=checkpoint is for our own checkpoints. Name one of those first.")
    tokenizer, config = stored.tokenizer, stored.manifest.config
    # Adapters and a running average are in the weights now.
    config = config | {"lora": {}, "optim": config["optim"] | {"average": {}}}
    changes = {"tokenizer": tokenizer.name, "tokenizer_fingerprint": tokenizer.fingerprint}
    manifest = stored.manifest.model_copy(update=changes | {"config": config, "base": None})
    with writing_folder(out) as folder:
        shapes, read = parameter_shapes(stored.model), stored.open_weights()
        read(weights := {name: torch.empty(shape) for name, shape in shapes.items()})
        write_tensors({f"model.{name}": each for name, each in weights.items()}, folder, None)
        checkpoint = Checkpoint(folder)
        if carried := stored.carried():
            write_file(checkpoint.carried_file, carried)
        checkpoint.describe(manifest, tokenizer, data={}, shards={}, left_out=[UNFINISHED_MARK])


def _as_llama(stored: Pretrained) -> Pretrained:
    """AutoTokenizer splits text by Qwen's rules for any Qwen2. With one more bias, at zero, the
    same model is a Llama."""
    if stored.model.architecture()["sliding_window"] or stored.model.is_sparse:
        logger.warning(
            "AutoTokenizer splits text by Qwen's rules for any Qwen2, which gives this one other "
            "tokens. Load its tokenizer with PreTrainedTokenizerFast."
        )
        return stored

    def read_with_zero_bias(read: Reader, tensors: Mapping[str, torch.Tensor]) -> None:
        added = {name: t.zero_() for name, t in tensors.items() if name.endswith(".out.bias")}
        read({name: tensor for name, tensor in tensors.items() if name not in added})

    logger.info("Exporting as a Llama, since a Qwen2 would not keep this tokenizer.")
    return replace(
        stored,
        model=stored.model.model_copy(update={"family": "llama", "attention_out_bias": True}),
        open_weights=lambda: partial(read_with_zero_bias, stored.open_weights()),
    )


def _write_tokenizer(
    stored: Pretrained, folder: Path, model_type: str | None = None
) -> dict[str, Any]:
    """Returns the special ids. They are spelled out, since each family has defaults of its own."""
    ids: dict[str, Any] = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    ids |= stored.token_ids
    if stored.tokenizer_config is None:
        logger.warning("%s has no tokenizer, so the export has none.", stored.origin)
        return ids
    tokenizer = stored.tokenizer
    ids |= {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
    if ids["pad_token_id"] is None:
        ids["pad_token_id"] = tokenizer.settings("config.json").get("pad_token_id")
    pad_id = None
    if stored.model.heads == "value":
        pad_id = ids["pad_token_id"] = reward_pad_id(stored, ids["pad_token_id"])
        warn_if_read_elsewhere(stored)
    export_tokenizer(tokenizer, stored.add_bos, folder, model_type, pad_id)
    generation = tokenizer.settings("generation_config.json") | ids
    write_json(folder / "generation_config.json", generation | {"eos_token_id": tokenizer.end_ids})
    return ids


def _write_weights(
    stored: Pretrained,
    layout: list[Stack],
    carried: dict[str, torch.Tensor],
    folder: Path,
    dtype: torch.dtype,
    shard_bytes: float,
) -> None:
    """Holds one file's tensors at a time."""
    read, shards = stored.open_weights(), list(_shards(layout, shard_bytes / dtype.itemsize))
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WEIGHTS
        shapes = {name: shape for stack in shard for name, shape in stack.parts.items()}
        ours = {
            name: torch.empty(shape, dtype=_dtype_of(name, dtype)) for name, shape in shapes.items()
        }
        read(ours)
        theirs = dict(carried) if number == len(shards) else {}
        uses = Counter(name for stack in shard for name in stack.parts)
        for stack in shard:
            theirs |= stack.tensors(ours)
            uses.subtract(stack.parts.keys())
            ours = {name: tensor for name, tensor in ours.items() if uses[name]}
        save_file(theirs, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(theirs, file)
    if len(shards) > 1:
        size = _count(layout) * dtype.itemsize + sum(each.nbytes for each in carried.values())
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})


def _dtype_of(name: str, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if name.endswith(".selection_bias") else dtype


def _count(layout: list[Stack]) -> int:
    return sum(shape.numel() for stack in layout for shape in stack.parts.values())


def _shards(layout: list[Stack], most_elements: float) -> Iterator[list[Stack]]:
    shard: list[Stack] = []
    for stack in layout:
        if shard and _count([*shard, stack]) > most_elements:
            yield shard
            shard = []
        shard.append(stack)
    yield shard
