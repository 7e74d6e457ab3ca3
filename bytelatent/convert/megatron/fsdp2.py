"""MindSpeed-LLM's train_fsdp2.py, which trains transformers' models without Megatron.

Its recipe is a YAML file, over which a script lays flags such as --training.lr.
"""

import json
from typing import Any

import yaml

from bytelatent.convert import families
from bytelatent.convert.megatron import launch, layout, open_values
from bytelatent.convert.megatron.fsdp2_keys import TABLE
from bytelatent.convert.shell import Script
from bytelatent.convert.shell_files import Files
from bytelatent.convert.shell_values import is_unknown
from bytelatent.convert.tables import BLOCK_SCALED
from bytelatent.convert.translation import Request, Translation, Values
from bytelatent.core.errors import UserError
from bytelatent.core.nested import leaves
from bytelatent.pretrained.hf.families import is_family
from bytelatent.system.yaml_limits import check_yaml

_PROGRAM = "train_fsdp2.py"
_WEIGHTS, _DATA, _FILE = "model.model_name_or_path", "data.dataset", "data.dataset.file_name"
_PRECISIONS = {"bf16": "bf16", "fp16": "bf16", "fp32": "fp32"}
# Their loader -> the stage that it serves, and our objective.
_LOADERS = {"mg": ("pt", "next_token"), "lf": ("sft", "sft")}


def commands_of(script: Script) -> list[list[str]]:
    found = {tuple(words) for words in script.commands if any(map(_is_the_program, words))}
    return [list(words) for words in found]


def _is_the_program(word: str) -> bool:
    return word.endswith(_PROGRAM)


def translate_script(script: Script, request: Request, job: Translation | None) -> Translation:
    words, *others = commands_of(script)
    if others:
        raise UserError(f"The script has {1 + len(others)} training commands. Keep one of them.")
    start = next(at for at, word in enumerate(words) if _is_the_program(word))
    arguments, notes = words[start + 1 :], list[str]()
    if not script.unread:
        arguments, notes = open_values.without_unset_groups(arguments)
    (_, files), *flags = launch.grouped(arguments)
    theirs: Values = {}
    for name in files:
        theirs |= leaves(_read_mapping(script.files, name, yaml.safe_load))
    for flag, values in flags:
        key = flag.replace("-", "_")
        theirs = {old: value for old, value in theirs.items() if not old.startswith(f"{key}.")}
        theirs |= leaves({key: _value_of(values)})
    launcher = launch.translate(words[:start], script.slurm_options, request)
    t = _translate(theirs, request, script.files, [launcher, *([job] if job else [])])
    t.notes += notes
    return t


def translate(recipe: dict[Any, Any], request: Request) -> Translation:
    """Of the YAML file alone."""
    files = Files(request.path.absolute().parent if request.path else None)
    return _translate(leaves(recipe), request, files, [])


def _read_mapping(files: Files, name: str, parse: Any) -> dict[str, Any]:
    if (text := files.read(name)) is None:
        raise UserError(f"The recipe names {name}, which is not in its folder or in one above.")
    check_yaml(text, name)
    try:
        values = parse(text)
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"Cannot read {name}: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{name} must hold keys with their values.")
    return values


def _value_of(words: list[str]) -> Any:
    """A flag without a word is a switch, and a data set may be a JSON object."""
    if len(words) != 1:
        return words or True
    if words[0].startswith("{") and not is_unknown(words[0]):
        try:
            return json.loads(words[0])
        except ValueError as error:
            raise UserError(f"{words[0]} is not valid JSON: {error}") from None
    return {"true": True, "false": False}.get(words[0].lower(), words[0])


def _translate(
    theirs: Values, request: Request, files: Files, around: list[Translation]
) -> Translation:
    theirs = {key: None if value == "None" else value for key, value in theirs.items()}
    t = Translation("a recipe of MindSpeed's FSDP2 trainer", TABLE, theirs, request)
    _model(t)
    if t.lacking:
        return t
    for outer in around:
        t.enclose_in(outer)
    _data(t, files)
    _batch(t)
    _length(t)
    _optimizer(t)
    _layout(t)
    _intervals(t)
    return t


def _model(t: Translation) -> None:
    origin = str(t.overrides.get("init_from") or t.text(_WEIGHTS))
    if name := t.text("model.model_id"):
        family: str | None = "minimax_m2" if name == "minimax_m27" else name
        if not is_family(str(family)):
            t.skip("It is not read, since the model's family is missing.", *t.known)
            t.lack(f"the family {name}", f"{name} is none of our families.", "model.model_id")
            return
    else:
        family = families.check_family(t, _WEIGHTS, "init_from")
    if not origin:
        t.need("init_from", "The recipe names no model.", _WEIGHTS)
    if t.is_on(flag := "model.train_from_scratch"):
        t.need("model", "Random weights need their sizes, such as a preset's.", flag)
        t.put("data.tokenizer.name", "hf", _WEIGHTS)
        t.copy("data.tokenizer.path", t.first("model.tokenizer_name_or_path", _WEIGHTS))
    else:
        t.put("init_from", origin, _WEIGHTS, "model.model_id")
        families.stand_in_for_weights(t, origin, family)
        if t.text(key := "model.tokenizer_name_or_path", origin).rstrip("/") != origin.rstrip("/"):
            t.notes.append(f"init_from brings its own tokenizer, in place of {t.text(key)}.")
        t.skip("init_from brings its tokenizer.", key)
    if family in families.WITH_EXPERTS:
        _routing(t)


def _routing(t: Translation) -> None:
    if t.is_on(key := "optimization.fix_router"):
        t.put("model.routing.force_balance", True, key)
    if t.number(key := "training.router_aux_loss_coef") and t.text("training.stage") == "pt":
        method = "one balance loss for all layers together"
        t.lack(method, f"We do not have {method}.", key)
    t.put("model.routing.balance_loss", 0.0)
    t.put("model.routing.bias_rate", 0.0)


def _data(t: Translation, files: Files) -> None:
    loader, stage = "data.data_manager_type", "training.stage"
    served, objective = _LOADERS.get(t.text(loader, "lf"), ("", "sft"))
    if served != t.text(stage, "sft"):
        t.refuse(
            "The stage pt converts with the loader mg, and sft with lf.", t.first(loader, stage)
        )
    t.put("objective.name", objective, stage, loader)
    _sources(t, files)
    t.put("eval.enabled", False)
    if objective == "sft":
        _examples(t)
        return
    t.put("data.add_bos", False)
    t.put("data.add_eos", t.is_on("data.append_eod"), "data.append_eod")
    t.put("data.doc_masking", t.is_on("data.reset_attention_mask"), "data.reset_attention_mask")
    if "data.split" in t:
        t.put("data.split", t.text("data.split").split(","), "data.split")
    unread = ("data.max_samples", "training.disable_shuffling", "data.packing", "data.template")
    t.skip("MindSpeed's loader for pretraining does not read it either.", *unread)


def _sources(t: Translation, files: Files) -> None:
    """A data set is a file, or a name in MindSpeed's list of them."""
    key, path = t.first(_FILE, _DATA), t.text(_FILE)
    if "data.sources" in t.overrides:
        t.credit("data.sources", key)
        return
    if key == _DATA and key in t:
        listing = f"{t.text('data.dataset_dir', 'configs/fsdp2/data')}/dataset_info.json"
        entry = _read_mapping(files, listing, json.loads).get(t.text(key))
        is_plain = isinstance(entry, dict) and entry.keys() <= {"file_name", "formatting"}
        path = str(entry.get("file_name", "")) if entry and is_plain else ""
    if not path or "," in path or len(t.words(_FILE)) > 1:
        t.need("data.sources", "It converts if it is one file, with no renamed columns.", key)
    else:
        t.put("data.sources", {path: 1}, key, "data.dataset_dir")


def _examples(t: Translation) -> None:
    packing = ("data.packing", "data.neat_packing")
    t.put("data.packing", any(map(t.is_on, packing)), *packing)
    if t.is_on("data.packing") and not t.is_on("data.neat_packing"):
        t.notes.append("The examples in a packed row do not see each other, as with neat_packing.")
    in_order = "training.disable_shuffling"
    t.put("data.shuffle", str(t.theirs.get(in_order)).lower() not in ("1", "true"), in_order)
    if t.is_on("data.mask_history"):
        t.put("data.loss_on", "last", "data.mask_history")
    t.copy("data.enable_thinking", "data.enable_thinking")
    if (limit := "data.max_samples") in t:
        t.skip("See the note on the number of records.", limit)
        t.notes.append(
            f"The source is read whole. If it has more than {t.count(limit):,} records, save the "
            "first so many as a file, since MindSpeed takes only those."
        )
    if "data.template" in t and "data.chat_template" not in t.overrides:
        t.notes.append(
            f"The tokenizer's chat template stands in for MindSpeed's {t.text('data.template')}. "
            "apps.train --preview shows it, and data.chat_template sets another."
        )


def _batch(t: Translation) -> None:
    """MindSpeed requires fsdp_size to be the number of all ranks."""
    rows, passes = "training.per_device_train_batch_size", "training.gradient_accumulation_steps"
    t.copy("data.batch_size", rows, 8)
    data_ranks = max(1, t.count("parallel.fsdp_size") // t.count("parallel.cp_size"))
    total = t.count(rows, 8) * t.count(passes) * data_ranks
    t.put("data.global_batch_size", total, rows, passes, "parallel.fsdp_size")


def _length(t: Translation) -> None:
    most, epochs = "training.max_steps", "training.num_train_epochs"
    is_tuning = t.ours["objective.name"] == "sft"
    if t.number(most) > 0:
        t.put("steps", t.count(most), most)
        t.skip("max_steps sets the length.", epochs)
        if is_tuning:
            t.notes.append(
                f"The run takes all its steps. MindSpeed would stop sooner if "
                f"{t.number(epochs, 3):g} epoch(s) took fewer: in that case, set epochs."
            )
    elif is_tuning:
        t.put("epochs", t.count(epochs, 3), epochs, most)
    else:
        t.need("steps", "Running text has no epochs here.", most)


def _optimizer(t: Translation) -> None:
    t.choose("optim.name", "training.optimizer", {"adamw": "adamw", "fused_adamw": "adamw"})
    t.copy("optim.lr", "training.lr", 1e-5)
    t.copy("optim.weight_decay", "training.weight_decay", 0.01)
    t.put("optim.clip", t.number("training.max_grad_norm", 1) or None, "training.max_grad_norm")
    shapes = {name: name for name in ("cosine", "linear", "constant")}
    if t.choose("optim.scheduler", "training.lr_scheduler_type", shapes, "cosine") == "cosine":
        floor = t.number("training.min_lr", 1e-6) / (t.number("training.lr", 1e-5) or 1)
        t.put("optim.lr_min_ratio", floor, "training.min_lr")
    else:  # Only MindSpeed's cosine has a floor.
        t.put("optim.lr_min_ratio", 0)
    share, steps = t.number(key := "training.warmup_ratio", 0.03), t.size("steps", 0)
    t.put("optim.warmup", int(share * steps), key)
    if share and not steps:
        t.need("optim.warmup", "It is a share of the steps, which only the data tells.", key)


def _layout(t: Translation) -> None:
    t.choose("distributed.model_dtype", "parallel.param_dtype", _PRECISIONS, "bf16")
    t.choose("distributed.gradient_dtype", "parallel.reduce_dtype", _PRECISIONS)
    if t.choose("distributed.float8", "model.quant_recipe_name", {"mxfp8": "rowwise"}):
        t.notes.append(BLOCK_SCALED)
    if (context := t.size("distributed.cp_size")) > 1:
        kinds = {"ulysses": context, "ring": 1, "kvallgather": 1}
        t.choose("distributed.ulysses_size", "parallel.cp_type", kinds, "ulysses")
    layout.fit_job(t)


def _intervals(t: Translation) -> None:
    for ours, key, usual in (
        ("checkpoint.dump.every", "training.save_steps", 500),
        ("checkpoint.dump.keep", "training.save_total_limit", 3),
        ("logging.freq", "training.logging_steps", 1),
    ):
        if (number := t.number(key, usual)) > 0:
            t.put(ours, number, key)
    if t.number("training.save_steps", 500) <= 0:
        t.put("checkpoint.dump.every", None, "training.save_steps")
