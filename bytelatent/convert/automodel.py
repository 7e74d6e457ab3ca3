"""NeMo Automodel's fine-tuning recipes."""

import re
from pathlib import Path
from typing import Any

from bytelatent.convert.automodel_keys import FAMILIES, PRESETS, TABLE
from bytelatent.convert.translation import Request, Translation, as_number
from bytelatent.core.nested import leaves
from bytelatent.data.examples.shapes import READ
from bytelatent.data.hub_sets import ROOT
from bytelatent.pretrained.hf.families import family_names
from bytelatent.pretrained.hf.settings import text_settings
from bytelatent.system.files import read_json
from bytelatent.system.hub import is_hub_name

_OBJECTIVES = {
    "TrainFinetuneRecipeForNextTokenPrediction": "sft",
    "DiffusionGemmaSFTRecipe": "block_diffusion",
}
_DATA_SETS = (
    "HellaSwag",
    "ChatDataset",
    "make_squad_dataset",
    "ColumnMappedTextInstructionDataset",
)
_PATHS = ("path_or_dataset_id", "path_or_dataset", "dataset_name")
_PRECISIONS = {"bfloat16": "bf16", "bf16": "bf16", "float16": "bf16", "float32": "fp32"}
_SCHEDULES = {"1f1b": "1f1b", "gpipe": "gpipe", "interleaved1f1b": "interleaved_1f1b"}
_NAME = "model.pretrained_model_name_or_path"
_GPUS_PER_NODE = 8


def translate(recipe: dict[Any, Any], request: Request) -> Translation:
    theirs = {key: _plain(key, value) for key, value in leaves(recipe).items()}
    t = Translation("an Automodel recipe", TABLE, theirs, request)
    t.choose("objective.name", "recipe", _OBJECTIVES, next(iter(_OBJECTIVES)))
    t.choose("objective.name", "dllm.mode", {"block_diffusion": "block_diffusion"})
    for part in (_model, _source, _batches, _optimizer, _schedule, _lora, _layout, _launcher):
        part(t)
    _validation(t)
    return t


def _plain(key: str, value: Any) -> Any:
    if key.endswith(("_target_", "_dtype")) and isinstance(value, str):
        return value.rpartition(".")[2]  # modules move between releases
    return None if value in ("none", "None") else value


def _model(t: Translation) -> None:
    if t.text("model._target_") == "from_pretrained":
        t.credit("init_from", "model._target_")
        _family(t)
    else:
        t.ours.pop("init_from", None)
        t.need("model", "Random weights need the sizes of a preset.", "model._target_")
        t.skip("The preset gives the sizes.", *(k for k in t.theirs if "model.config." in k), _NAME)
    if t.text(kernel := t.first("model.backend.attn", "model.attn_implementation")) == "sdpa":
        t.put("model.attn_impl", "sdpa", kernel)
    else:
        t.skip("model.attn_impl=auto picks among torch's kernels.", kernel)
    if "dllm.pad_block_size" in t:
        t.credit("model.diffusion.canvas_length", "dllm.pad_block_size")
        if t.count("dllm.pad_block_size") != t.ours.get("model.diffusion.canvas_length"):
            t.refuse("A response is always filled up to whole canvases.", "dllm.pad_block_size")
    tokenizer = "dataset.tokenizer.pretrained_model_name_or_path"
    if t.text(tokenizer, t.text(_NAME)) == t.text(_NAME):
        t.skip("init_from brings its tokenizer.", tokenizer)
    else:
        t.refuse("init_from brings its own tokenizer, and this names another.", tokenizer)


def _family(t: Translation) -> None:
    """Weights are not fetched, so a folder's config.json or else the name must tell."""
    origin = str(t.overrides.get("init_from") or t.text(_NAME))
    name = origin.lower().rstrip("/")
    family = next((FAMILIES[each] for each in FAMILIES if re.search(each, name)), None)
    if (file := Path(origin, "config.json")).is_file():
        settings = text_settings(read_json(file))
        family = str(settings.get("model_type")) if isinstance(settings, dict) else None
    elif family is None and origin and ("init_from" in t.overrides or not is_hub_name(origin)):
        t.notes.append(f"The family of {origin} is checked when the run starts.")
        return
    if family not in family_names():
        t.refuse(
            f"{origin or 'The model'} is of {f'the family {family}, and ' if family else ''}none "
            f"of our families ({', '.join(family_names())}). If its name only hides that it "
            "is, give the name as init_from=...",
            _NAME,
        )
    elif preset := next((PRESETS[each] for each in PRESETS if re.search(each, name)), None):
        t.presets["model"] = preset
    if family in ("minimax_m2", "deepseek_v3") and not t.is_on("model.freeze_router"):
        if "model" not in t.presets:
            t.put("model.moe.selection_bias", True)
        if "peft._target_" not in t:
            t.put("model.routing.bias_rate", 1e-3)


def _source(t: Translation) -> None:
    kind = t.text("dataset._target_")
    key = t.first(*(f"dataset.{name}" for name in _PATHS))
    if kind not in _DATA_SETS or key not in t:
        reason = f"The data sets that convert are {', '.join(_DATA_SETS)}, each with its path."
        t.need("data.sources", reason, "dataset._target_")
        own = [key for key in t.theirs if key.startswith("dataset.") and not TABLE.rule_of(key)]
        t.skip("It belongs to a data set that data.sources replaces.", *own)
        return
    names = [re.sub("^rowan/", "Rowan/", name) for name in t.words(key)]
    if all(re.fullmatch(r"[\w-]+/[\w.-]+(?<!json)(?<!jsonl)(?<!parquet)", each) for each in names):
        t.put("data.root_dir", ROOT, key)
        names = [f"{name}/{t.text('dataset.name')}".rstrip("/") for name in names]
        if not re.fullmatch(r"train(_\w+)?", t.text("dataset.split", "train")):
            t.need(
                "data.sources", "A hub set is trained on its whole train split.", "dataset.split"
            )
    sources = dict.fromkeys(names, 1)
    t.put("data.sources", sources, key, "dataset._target_", "dataset.name", "dataset.split")
    for column in [key for key in t.theirs if key.startswith("dataset.column_mapping.")]:
        t.skip("A record's fields tell its shape.", column)
        if t.text(column).lower() not in READ:
            t.need("data.sources", f"No shape of record has a field {t.text(column)}.", column)
    if kind == "HellaSwag":
        t.copy("data.seq_len", "dataset.seq_length", 320)  # more than its longest example
    if kind == "make_squad_dataset":
        t.notes.append("SQuAD goes through the chat template, and not Automodel's wording.")


def _validation(t: Translation) -> None:
    trained, held_out = (
        " ".join(word for name in (*_PATHS, "name") for word in t.words(f"{section}.{name}"))
        for section in ("dataset", "validation_dataset")
    )
    split = t.text("validation_dataset.split")
    is_other_split = split and not re.fullmatch(r"(val|test)\w*", split)
    if (held_out and held_out != trained) or is_other_split:
        t.notes.append(
            "Validation uses the held-out split of data.sources, and not the recipe's "
            f"validation_dataset ({f'{held_out} {split}'.strip()})."
        )


def _batches(t: Translation) -> None:
    t.copy("data.batch_size", "step_scheduler.local_batch_size", 1)
    t.copy("data.global_batch_size", "step_scheduler.global_batch_size", 32)
    t.put("data.shuffle", t.is_on("dataloader.shuffle"), "dataloader.shuffle")
    t.copy("logging.freq", "step_scheduler.log_remote_every_steps", 1)
    if "step_scheduler.max_steps" in t:
        t.skip("max_steps sets the length, even past these epochs.", "step_scheduler.num_epochs")
    else:
        t.copy("epochs", "step_scheduler.num_epochs", 10)
    if t.ours.get("objective.name") == "block_diffusion":
        t.skip("Block diffusion always supervises the last turn.", "dataset.mask_history")
    elif t.is_on("dataset.mask_history"):
        t.put("data.loss_on", "last", "dataset.mask_history")
    packed = "packed_sequence.packed_sequence_size"
    t.put("data.packing", t.number(packed) > 0, packed)
    if t.number(packed) > 0:
        t.copy("data.seq_len", packed)
    t.put("eval.enabled", "validation_dataset._target_" in t, "validation_dataset._target_")
    if "checkpoint.enabled" in t and not t.is_on("checkpoint.enabled"):  # a run always saves
        t.put("checkpoint.dump.keep", 1, "checkpoint.enabled")
        t.put("checkpoint.eval.keep", 1, "checkpoint.enabled")


def _optimizer(t: Translation) -> None:
    kinds = dict.fromkeys(("AdamW", "Adam", "FusedAdam"), "adamw")
    t.choose("optim.name", "optimizer._target_", kinds, "AdamW")
    kind = t.text("optimizer._target_", "AdamW")
    t.copy("optim.lr", "optimizer.lr", 1e-3)
    t.copy("optim.weight_decay", "optimizer.weight_decay", 0.01 if kind == "AdamW" else 0)
    if kind == "Adam" and t.number("optimizer.weight_decay"):
        reason = "Adam adds its decay to the gradient, and the decay here is AdamW's."
        t.need("optim.weight_decay", reason, "optimizer.weight_decay")
    betas = as_number(t.words("optimizer.betas")) or [0.9, 0.999]
    for number, beta in enumerate(betas, 1):
        t.put(f"optim.beta{number}", beta, "optimizer.betas")
    if len(betas) != 2:
        t.refuse("Adam takes two of them.", "optimizer.betas")


def _schedule(t: Translation) -> None:
    if not any(key.startswith("lr_scheduler.") for key in t.theirs):
        for key, value in {"scheduler": "constant", "warmup": 0, "lr_min_ratio": 0}.items():
            t.put(f"optim.{key}", value)
        return
    styles = {name: name for name in ("cosine", "linear", "constant")}
    t.choose("optim.scheduler", "lr_scheduler.lr_decay_style", styles, "cosine")
    peak, steps = t.number("optimizer.lr", 1e-3) or 1, t.size("steps", 0)
    least = t.number("lr_scheduler.min_lr", peak / 100)
    t.put("optim.lr_min_ratio", least / peak, "lr_scheduler.min_lr")
    t.copy("optim.warmup", "lr_scheduler.lr_warmup_steps", min(1000, steps // 10))
    if not (steps or "lr_scheduler.lr_warmup_steps" in t or "optim.warmup" in t.overrides):
        t.notes.append(
            "Automodel warms up for a tenth of the steps, at most 1000, and only the data tells "
            "how many there are. This run has no warm-up until you set optim.warmup."
        )
    if t.ours["optim.warmup"] and "lr_scheduler.init_lr" not in t:
        t.notes.append("The warm-up starts at 0, and not at a tenth of the peak.")
    t.skip("The warm-up starts at 0 here.", "lr_scheduler.init_lr")
    if t.ours["optim.warmup"] and t.number("lr_scheduler.init_lr"):
        t.refuse("The warm-up always starts at 0.", "lr_scheduler.init_lr")
    if t.number("lr_scheduler.lr_decay_steps", steps) != steps:
        if t.ours["optim.scheduler"] == "constant":
            t.skip("The rate is constant.", "lr_scheduler.lr_decay_steps")
        else:
            t.copy("optim.decay_steps", "lr_scheduler.lr_decay_steps")


def _lora(t: Translation) -> None:
    if not any(key.startswith("peft.") for key in t.theirs):
        return
    t.copy("lora.rank", "peft.dim", 8)
    t.credit("lora.rank", "peft._target_")
    patterns = t.words("peft.target_modules")
    if t.is_on("peft.match_all_linear") or not patterns:
        t.skip("By default, each matrix of the blocks has an adapter.", "peft.match_all_linear")
    else:
        names = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
        paths = [f"{'self_attn' if len(name) == 6 else 'mlp'}.{name}" for name in names]
        targets = []
        for pattern in patterns:
            ending = re.escape(pattern.replace(".*", "*")).replace(r"\*", ".*")
            found = [path for path in paths if re.fullmatch(rf"(.*\.)?{ending}", f"m.{path}")]
            targets += [path.partition(".")[2] for path in found]
            if not found:
                reason = f"{pattern} is none of {', '.join(names)} in every layer."
                t.need("lora.targets", reason, "peft.target_modules")
        t.put("lora.targets", list(dict.fromkeys(targets)), "peft.target_modules")
    if t.is_on("quantization.load_in_4bit"):
        t.put("lora.quantize", "nf4", "quantization.load_in_4bit")


def _layout(t: Translation) -> None:
    strategies = {"fsdp2": "full_shard", "megatron_fsdp": "full_shard", "ddp": "no_shard"}
    t.choose("distributed.fsdp_type", "distributed.strategy", strategies)
    t.choose("distributed.model_dtype", "distributed.mp_policy.param_dtype", _PRECISIONS)
    t.choose("distributed.gradient_dtype", "distributed.mp_policy.reduce_dtype", _PRECISIONS)
    if t.is_on("fp8.enabled"):
        recipes = {name: name for name in ("tensorwise", "rowwise")}
        t.choose("distributed.float8", "fp8.recipe_name", recipes, "tensorwise")
        t.credit("distributed.float8", "fp8.enabled")
    if t.size("distributed.pp_size") > 1:
        t.copy("data.batch_size", "distributed.pipeline.pp_microbatch_size", 1)
        t.skip("A pipeline takes all microbatches at once.", "step_scheduler.local_batch_size")
        t.choose("distributed.pp_schedule", "distributed.pipeline.pp_schedule", _SCHEDULES)
        t.copy("distributed.layers_per_stage", "distributed.pipeline.layers_per_stage")
        t.copy(
            "distributed.round_stages", "distributed.pipeline.round_virtual_stages_to_pp_multiple"
        )
    if (experts := t.size("distributed.ep_size")) > 1:
        t.put("eval.generator.ep_size", experts, "distributed.ep_size")
        t.put("eval.generator.fsdp_type", "no_shard", "distributed.ep_size")


def _launcher(t: Translation) -> None:
    """A recipe seldom says how many GPUs it had, so this is often the least that it needs."""
    tensor, context, pipeline, experts, copies = (
        t.size(f"distributed.{key}")
        for key in ("tp_size", "cp_size", "pp_size", "ep_size", "dp_replicate")
    )
    holders = max(max(t.count("distributed.dp_size"), copies) * context, experts)
    ranks = tensor * pipeline * holders
    if "ci.nodes" in t:
        ranks = max(ranks, t.count("ci.nodes") * _GPUS_PER_NODE)
    nodes, keys = -(-ranks // _GPUS_PER_NODE), ("ci.nodes", "distributed.dp_size")
    t.put("launcher.name", "slurm" if nodes > 1 else "local", *keys)
    t.put("launcher.nodes", nodes, *keys)
    t.put("launcher.gpus_per_node", min(ranks, _GPUS_PER_NODE), *keys)
