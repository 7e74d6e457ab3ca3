"""The `model` section: pretrained weights, or an architecture that starts from random ones."""

from typing import Any

from bytelatent.convert import families
from bytelatent.convert.automodel import data
from bytelatent.convert.translation import Translation, as_number
from bytelatent.core.errors import UserError
from bytelatent.core.nested import leaves, merged_at
from bytelatent.pretrained.hf.families import FAMILIES
from bytelatent.pretrained.hf.settings import read_settings
from bytelatent.system.hub import is_hub_name

_NAMES = ("model.pretrained_model_name_or_path", "model.config.pretrained_model_name_or_path")
_TOKENIZER = "dataset.tokenizer.pretrained_model_name_or_path"
_CONFIG = "model.config."
_BALANCE = ("model.router_aux_loss_coef", "model.config.router_aux_loss_coef")
_DEPTHS = ("model.num_nextn_predict_layers", "model.config.num_nextn_predict_layers")
# What Automodel's own GPT-2 has, whatever its sizes.
_NANO_GPT = {
    "positions": "learned",
    "norm": "layer",
    "activation": "gelu",
    "ffn_gated": False,
    "qkv_bias": True,
    "attention_out_bias": True,
    "ffn_bias": True,
    "weight_tying": True,
    "embedding_dropout": 0.1,
    "attention_dropout": 0.1,
    "init_base_std": 0.02,
}


def translate(t: Translation) -> str | None:
    """Returns the model's family, if that can be told."""
    target = t.text("model._target_")
    if target == "build_gpt2_model":
        family: str | None = _nano_gpt(t)
    elif target.endswith("from_pretrained") or t.is_on("model.load_base_model"):
        family = _pretrained(t)
    elif target.endswith("from_config"):
        family = _named_architecture(t) if t.first(*_NAMES) in t else _spelt_out_architecture(t)
    else:
        t.need("model", "It is neither from_pretrained nor from_config.", "model._target_")
        family = None
    if t.lacking:
        others = [key for key in t.theirs if key.startswith("model.") and not t.is_refused(key)]
        t.skip("It is not read, since the model's family is missing.", *others, _TOKENIZER)
        return None
    _tokenizer(t)
    _routing(t, family)
    _multi_token_prediction(t, family)
    _attention(t)
    return family


def _pretrained(t: Translation) -> str | None:
    key = t.first(*_NAMES)
    if key not in t:
        t.need("init_from", "The recipe names no model.", key)
    t.copy("init_from", key)
    t.credit("init_from", "model._target_", "model.load_base_model")
    family = families.check_family(t, key, "init_from")
    origin = str(t.overrides.get("init_from") or t.text(key))
    families.stand_in_for_weights(t, origin, family)
    return family


def _named_architecture(t: Translation) -> str | None:
    """Random weights, in the shape of a published model."""
    key = t.first(*_NAMES)
    origin = t.text(key)
    t.credit("model", key, "model._target_")
    if "model" in t.overrides or (family := families.check_family(t, key, "init_from")) is None:
        if not (t.lacking or t.overrides.get("init_from")):
            t.need("model", f"{origin} has no config.json.", key)
        return None
    if settings := families.stored_settings(origin):
        _put_architecture(t, settings, key)
    elif preset := families.told_by_name(origin, families.PRESETS):
        t.presets["model"] = preset
        t.put("model.init_base_std", 0.02)  # transformers' initializer_range
    elif data.is_random(t):
        t.notes.append(
            f"No preset has the sizes of {origin}, so this benchmark loads its weights, where "
            "Automodel draws random ones."
        )
        return _pretrained(t)
    else:
        reason = (
            f"Random weights need the sizes of {origin}, which no preset has. Download its "
            "config.json, and put that folder in this key."
        )
        t.need("model", reason, key)
    return family


def _spelt_out_architecture(t: Translation) -> str | None:
    """Random weights, in the shape that the arguments of a class like Qwen3MoeConfig give."""
    key = f"{_CONFIG}_target_"
    architecture = t.text(key).removesuffix("Config")
    matching = (
        name for name, each in FAMILIES.items() if each.architecture.split("For")[0] == architecture
    )
    if (family := next(matching, None)) is None:
        reason = f"{t.text(key, 'The config')} is of none of our families."
        t.lack(f"the family of {t.text(key)}", reason, key)
        return None
    keys = [each for each in t.theirs if each.startswith(_CONFIG) and not t.table.rule_of(each)]
    settings: dict[str, Any] = {"model_type": family}
    for each in keys:
        path = each.removeprefix(_CONFIG).split(".")
        settings = merged_at(settings, path, as_number(t.theirs[each]))
    t.credit("model", "model._target_", *keys)
    _put_architecture(t, settings, key)
    return family


def _put_architecture(t: Translation, settings: dict[str, Any], key: str) -> None:
    try:
        config = read_settings(settings, "The model's config")
    except UserError as error:
        t.refuse(str(error), key)
        return
    t.credit("model", key)
    for name, value in leaves(config.model_dump(exclude_defaults=True)).items():
        t.ours[f"model.{name}"] = value
    if config.rope_scaling:  # Its kind may be a default, and yet picks the class.
        t.ours["model.rope_scaling.rope_type"] = config.rope_scaling.rope_type
    t.ours["model.init_base_std"] = settings.get("initializer_range", 0.02)
    if config.positions != "learned":  # Automodel also trains past this length.
        t.ours.pop("model.max_seqlen", None)


def _nano_gpt(t: Translation) -> str:
    t.put("model.family", "gpt2", "model._target_")
    for name, value in _NANO_GPT.items():
        t.put(f"model.{name}", value)
    t.copy("model.vocab_size", "model.vocab_size", 50257)
    t.copy("model.max_seqlen", t.first("model.n_ctx", "model.n_positions"), 2048)
    t.copy("model.dim", "model.n_embd", 768)
    t.copy("model.n_layers", "model.n_layer", 12)
    t.copy("model.n_heads", "model.n_head", 12)
    t.put("model.multiple_of", 1)
    return "gpt2"


def _tokenizer(t: Translation) -> None:
    own = t.text(t.first(*_NAMES))
    named = t.text(_TOKENIZER, own)
    if data.is_random(t):
        t.skip("Random tokens need no tokenizer.", _TOKENIZER)
        return
    if "moonlight" in named.lower() and is_hub_name(named):
        reason = f"The tokenizer of {named} is Python code, which is never run here. Save it as "
        reason += "a tokenizer.json, and give data.tokenizer.name=hf too."
        t.need("data.tokenizer.path", reason, _TOKENIZER)
    elif "init_from" not in t.ours:
        if t.text("model._target_") == "build_gpt2_model":
            named = named or "openai-community/gpt2"
        if not named:
            t.need("data.tokenizer", "The recipe names no tokenizer.", _TOKENIZER)
        t.put("data.tokenizer.name", "hf", _TOKENIZER)
        t.put("data.tokenizer.path", named, _TOKENIZER)
    elif named == own:
        t.skip("init_from brings its tokenizer.", _TOKENIZER)
    else:
        t.refuse("init_from brings its own tokenizer, and this names another.", _TOKENIZER)


def _routing(t: Translation, family: str | None) -> None:
    """transformers' own models, which force_hf picks, do nothing for balance."""
    fake = "model.backend.fake_balanced_gate"
    has_experts = "model.moe" in t.ours or family in families.WITH_EXPERTS
    if t.is_on(fake) and (has_experts or t.size("distributed.ep_size") > 1):
        t.put("model.routing.force_balance", True, fake)
    is_learned = not (t.is_on(fake) or t.is_on("model.force_hf") or t.is_on("model.freeze_router"))
    if family in families.WITH_BALANCE_LOSS:
        t.put("model.routing.balance_loss", _balance_weight(t) if is_learned else 0.0, *_BALANCE)
    if family in families.WITH_SELECTION_BIAS and is_learned:
        if t.has_section("peft"):
            t.notes.append("LoRA freezes the routers' selection bias, which Automodel still moves.")
        else:
            t.put("model.routing.bias_rate", 1e-3)


def _balance_weight(t: Translation) -> float:
    if (key := t.first(*_BALANCE)) in t:
        return float(t.number(key))
    origin = str(t.overrides.get("init_from") or t.text(t.first(*_NAMES)))
    if origin and not families.stored_settings(origin):
        t.notes.append(
            "model.routing.balance_loss is transformers' default. Automodel takes it from the "
            "router_aux_loss_coef of the model's config.json: set it if that has another."
        )
    return float(families.stored_settings(origin).get("router_aux_loss_coef", 1e-3))


def _multi_token_prediction(t: Translation, family: str | None) -> None:
    key = t.first(*_DEPTHS)
    if key not in t and family in ("qwen3_5_text", "qwen3_5_moe_text"):
        t.notes.append(
            "Automodel also trains the MTP module that config.json declares. To do so without "
            "LoRA, set model.mtp.depth=1."
        )
    if t.number(key) == 0:
        return
    if t.is_on("model.mtp_use_repeated_layer"):
        reason = "Each further token has a module of its own here."
        t.lack("MTP that repeats one module", reason, "model.mtp_use_repeated_layer")
    t.put("model.mtp.depth", t.count(key), key)
    t.copy("model.mtp.loss_weight", "model.mtp_loss_scaling_factor")


def _attention(t: Translation) -> None:
    kernel = t.first("model.backend.attn", "model.attn_implementation")
    if t.text(kernel) == "sdpa":
        t.put("model.attn_impl", "sdpa", kernel)
    else:
        t.skip("model.attn_impl=auto picks the kernel, and the result is the same.", kernel)
    if "dllm.pad_block_size" in t:
        t.credit("model.diffusion.canvas_length", "dllm.pad_block_size")
        if t.count("dllm.pad_block_size") != t.ours.get("model.diffusion.canvas_length"):
            t.refuse("A response is always filled up to whole canvases.", "dllm.pad_block_size")
