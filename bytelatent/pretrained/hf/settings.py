"""config.json, both ways. No setting is passed over unless it is known to change nothing."""

import math
import re
from typing import Any

from pydantic import ValidationError

from bytelatent.core.errors import UserError
from bytelatent.core.nested import merged_at
from bytelatent.models.config import ModelConfig, dotted, shortest_pattern
from bytelatent.models.rope_config import Llama3Scaling, LongRopeScaling
from bytelatent.pretrained.hf.families import FAMILIES
from bytelatent.pretrained.hf.family import FULL, SLIDING, Family, Settings, sliding_layers

_ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "swish": "silu",
    "relu2": "relu2",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
}
# Bookkeeping, other heads, and defaults for generation. `auto_map` names code that we never run.
_UNREAD = re.compile(
    r"_.*|summary_.*|output_.*|return_dict.*|transformers.*|unsloth_.*|.*_token_id|.*_penalty"
    r"|architectures|auto_map|(torch_)?dtype|use_cache|cache_implementation|initializer_range"
    r"|pretraining_tp|id2label|label2id|problem_type|task_specific_params|tokenizer_class"
    r"|chunk_size_feed_forward|gradient_checkpointing|torchscript|use_bfloat16|is_decoder"
    r"|(max|min|max_sequence)_length|do_sample|temperature|top_[kp]|num_beams|early_stopping"
)
_LAYER_BY_LAYER = ("qwen2", "qwen3", "gemma2", "qwen2_moe")
_PARTLY_ROTATING = ("phi3", "minimax_m2")


def read_settings(theirs: Any, origin: str) -> ModelConfig:
    """`origin` names the file in errors."""
    name = theirs.get("model_type") if isinstance(theirs, dict) else None
    if not isinstance(name, str) or name not in FAMILIES:
        raise UserError(
            f"{origin} has the model_type {name!r}, which is not supported. "
            f"These are: {', '.join(FAMILIES)}."
        )
    family = FAMILIES[name]
    classes = [str(each) for each in theirs.get("architectures") or []]
    has_one_label = len(theirs.get("id2label") or "01") == 1
    is_reward_model = family.scoring_architecture in classes and has_one_label
    is_plain = any(each == family.architecture or each.endswith("Model") for each in classes)
    if classes and not (is_plain or is_reward_model):
        raise UserError(
            f"{origin} is a {classes[0]}. Only {family.architecture} is supported, and "
            f"{family.scoring_architecture} with one label."
        )
    try:
        flat = family.dialect.flatten(theirs) if family.dialect else theirs
    except (TypeError, KeyError, AttributeError) as error:
        raise UserError(f"{origin} lacks one of its sections: {error}") from None
    left = {family.aliases.get(key, key): value for key, value in flat.items()}
    del left["model_type"]
    if fp8_block(left):
        del left["quantization_config"]
    if left.get("quantization_config"):
        raise UserError(
            f"{origin} has a quantization_config other than fp8 with a weight_block_size. "
            "Use the original weights."
        )
    heads = {"heads": "value" if is_reward_model else "vocabulary"}
    try:
        config = ModelConfig.model_validate(_take_settings(name, left) | heads)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        what = f"{key}={problem['input']!r}: " if key else ""
        raise UserError(f"{origin} cannot be followed: {what}{problem['msg']}") from None
    except (TypeError, ValueError, KeyError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"{origin} cannot be followed: {error}") from None
    if config.vocab_size is None:
        raise UserError(f"{origin} has no vocab_size. Give it the embedding's number of rows.")
    if ignored := {key: value for key, value in left.items() if _matters(family, key, value)}:
        raise UserError(
            f"{origin} has settings that would have to be ignored: {ignored}. "
            "If they change nothing, delete them in a local copy."
        )
    return config


def fp8_block(theirs: Settings) -> tuple[int, int] | None:
    """The rows and columns that share a scale, if the weights are in block-scaled fp8."""
    match theirs.get("quantization_config"):
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]}:
            return (rows, columns) if min(rows, columns) > 0 else None
    return None


def _matters(family: Family, key: str, value: Any) -> bool:
    only = {"is_encoder_decoder": False, **family.only}
    is_unread = key in family.unread or _UNREAD.fullmatch(key)
    return value is not None and not is_unread and (key not in only or value != only[key])


def _take_settings(name: str, left: Settings) -> Settings:
    """Removes from `left` each key that it has followed."""
    family = FAMILIES[name]
    ours = {"family": name, **family.fixed}
    for key, (our_keys, default) in family.keys.items():
        value = left.pop(key, default)
        if our_keys == "activation":
            if value not in _ACTIVATIONS:
                raise ValueError(f"{key}={value} is not one of {', '.join(_ACTIVATIONS)}.")
            value = _ACTIVATIONS[value]
        elif our_keys == "attention_scale":
            value = value**-0.5
        ours |= dict.fromkeys(our_keys.split(), value)
    if family.dialect:
        return _nested(ours | family.dialect.take(left, ours))
    if name in _LAYER_BY_LAYER:
        ours |= _take_windows(name, left, ours)
    if "positions" not in family.fixed:
        ours |= _take_rope(name, left, ours)
    if name == "qwen3_moe" and not left.pop("use_sliding_window", False):
        ours["sliding_window"] = None
    if name == "deepseek_v3":
        ours |= _take_deepseeks_sizes(left, ours)
    if name == "minimax_m2" and set(left.pop("attn_type_list", None) or ()) - {1}:
        raise ValueError("attn_type_list asks for lightning attention, which is not supported.")
    return _nested(ours)


def _nested(flat: Settings) -> Settings:
    """A section exists only if one of its keys is set."""
    ours: Settings = {}
    for key, value in flat.items():
        if value is not None or "." not in key:
            ours = merged_at(ours, key.split("."), value)
    return ours


def _take_deepseeks_sizes(left: Settings, ours: Settings) -> Settings:
    head = left.pop("qk_nope_head_dim", 128) + ours["mla.rope_dim"]
    scaling = ours["rope_scaling"] or {}
    growth = 0.1 * scaling.get("mscale_all_dim", 0) * math.log(max(scaling.get("factor", 1), 1))
    return {
        "head_dim": head,
        "attention_scale": head**-0.5 * (1 + growth) ** 2,
        "moe.shared_dim": (left.pop("n_shared_experts", 1) or 0) * ours["moe.expert_dim"] or None,
    }


def _take_windows(name: str, left: Settings, ours: Settings) -> Settings:
    window, layers = ours["sliding_window"], range(ours["n_layers"])
    if name == "gemma2":
        is_sliding = [layer % 2 == 0 for layer in layers]
    else:
        window = window if left.pop("use_sliding_window", False) else None
        first = left.pop("max_window_layers", 28)
        is_sliding = [layer >= first for layer in layers]
        if name == "qwen2_moe":
            is_sliding = [layer < first and layer % 2 == 0 for layer in layers]
    if kinds := left.pop("layer_types", None):
        is_sliding = sliding_layers(kinds, len(layers))
    if not window or not any(is_sliding):
        return {"sliding_window": None}
    return {"sliding_window": window, "window_pattern": shortest_pattern(is_sliding)}


def _take_rope(name: str, left: Settings, ours: Settings) -> Settings:
    """transformers 4 spreads these over several keys, and 5 holds them in one."""
    old, new = left.pop("rope_scaling", None), left.pop("rope_parameters", None)
    rope = {key: value for key, value in (old or new or {}).items() if value is not None}
    theta = rope.pop("rope_theta", left.pop("rope_theta", FAMILIES[name].rope_theta))
    width = left.pop("rotary_dim", None) if name == "minimax_m2" else None
    fraction = left.pop("partial_rotary_factor", None) or (width / ours["head_dim"] if width else 1)
    fraction = rope.pop("partial_rotary_factor", fraction)
    if fraction != 1 and name not in _PARTLY_ROTATING:
        raise ValueError(f"partial_rotary_factor={fraction} is not part of a {name} model.")
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    original = left.pop("original_max_position_embeddings", 4096 if name == "phi3" else None)
    if name == "phi3" and kind in ("su", "yarn"):  # its early names for LongRoPE
        kind = "longrope"
    if kind not in ("default", "linear", "llama3", "yarn", "longrope"):
        raise ValueError(f"the rope_type {kind} is not supported.")
    in_rope = rope.pop("original_max_position_embeddings", ours["max_seqlen"])
    if kind == "default" and rope:
        raise ValueError(f"RoPE without scaling has no use for {rope}.")
    if kind not in ("default", "linear"):
        original = rope["original_max_position_embeddings"] = original or in_rope
        rope.setdefault("factor", ours["max_seqlen"] / original)
    scaling = None if kind == "default" else {"rope_type": kind, **rope}
    return {"rope_theta": theta, "rope_fraction": fraction, "rope_scaling": scaling}


def write_settings(config: ModelConfig) -> Settings:
    """For the first family that expresses the model, which reading the result back proves."""
    wanted, misfits = _in_effect(config), {}
    for name in sorted(FAMILIES, key=lambda name: name != config.family):
        if not all(getattr(config, section) for section in FAMILIES[name].sections):
            continue
        theirs = _nearest_settings(name, config)
        if name in ("llama", "gemma2") and config.dim % config.n_heads:  # which they refuse
            continue
        try:
            got = _in_effect(read_settings(theirs, name))
        except UserError:  # its heads do not fit this family's rules
            continue
        misfits[name] = [
            f"model.{key}={wanted[key]}" for key in wanted if wanted[key] != got.get(key)
        ]
        if not misfits[name]:
            return theirs
    nearest = min(misfits, key=lambda name: len(misfits[name]), default=None)
    cause = (
        f"the nearest, {nearest}, cannot have {', '.join(misfits[nearest])}"
        if nearest
        else "none has such heads"
    )
    raise UserError(
        f"No Hugging Face architecture expresses this model: {cause}. "
        "bl.load, apps.eval and apps.generate read it as it is, and format=checkpoint writes it."
    )


def _in_effect(config: ModelConfig) -> Settings:
    """Its architecture. LongRoPE's factor only sets an amplitude, which has several spellings."""
    if isinstance(scaling := config.rope_scaling, LongRopeScaling):
        same = {"factor": 1.0, "attention_factor": round(scaling.amplitude, 9)}
        config = config.model_copy(update={"rope_scaling": scaling.model_copy(update=same)})
    return dotted(config.architecture())


def _nearest_settings(name: str, config: ModelConfig) -> Settings:
    family = FAMILIES[name]
    ours = dotted(config.model_dump() | config.architecture())
    ours["ffn_dim"], ours["moe.first_dense"] = (
        config.ffn_width,
        min(config.expert_layers, default=0),
    )
    ours["max_seqlen"], ours["vocab_size"] = config.context_length, config.vocab_size or 1
    ours["activation"] = next(
        key for key, kind in _ACTIVATIONS.items() if kind == config.activation
    )
    ours["attention_scale"] = round(config.score_scale**-2)
    theirs: Settings = {"architectures": [family.architecture], "model_type": name}
    if config.heads == "value":
        theirs |= {"architectures": [family.scoring_architecture], "id2label": {"0": "reward"}}
    for key, (our_keys, _) in family.keys.items():
        value = ours[our_keys.split()[0]]
        theirs[key] = (value or 0.0) if our_keys.endswith("dropout") else value
    theirs |= {key: family.only[key] for key in family.stated}
    if family.dialect:
        return family.dialect.nest(theirs, config)
    if name == "gpt2":
        theirs["n_ctx"] = config.context_length  # llama.cpp's name for it
    if name in _LAYER_BY_LAYER:
        windows = map(config.window_of, range(config.n_layers))
        theirs["layer_types"] = [SLIDING if window else FULL for window in windows]
        if name == "gemma2":  # which builds a window's mask whether a layer uses it or not
            theirs["sliding_window"] = ours["sliding_window"] or config.context_length
        else:
            theirs["use_sliding_window"] = ours["sliding_window"] is not None
    if name == "qwen3_moe":
        theirs["use_sliding_window"] = ours["sliding_window"] is not None
    if name == "deepseek_v3":
        theirs["qk_nope_head_dim"] = config.head_width - config.rotary_width
        theirs["n_shared_experts"] = (ours["moe.shared_dim"] or 0) // config.expert_width
        theirs["num_nextn_predict_layers"] = 0
    if name == "minimax_m2":
        theirs["rotary_dim"] = config.rotary_width
    if "positions" not in family.fixed:
        theirs |= _rope_settings(name, config)
    return theirs


def _rope_settings(name: str, config: ModelConfig) -> Settings:
    """As transformers 4 spells them, which 5 and other tools read too."""
    if name == "phi3":
        return {
            "rope_theta": config.rope_theta,
            "rope_scaling": _phis_scaling(config),
            "partial_rotary_factor": config.rope_fraction,
            "original_max_position_embeddings": config.short_context or config.context_length,
        }
    scaling = config.rope_scaling
    spelled = scaling.model_dump(exclude_none=True) if scaling else None
    theirs: Settings = {"rope_theta": config.rope_theta, "rope_scaling": spelled}
    if isinstance(scaling, Llama3Scaling | LongRopeScaling):
        # llama.cpp looks for Llama 3's length only here, and transformers 4 for LongRoPE's.
        theirs["original_max_position_embeddings"] = scaling.original_max_position_embeddings
    if isinstance(scaling, LongRopeScaling):  # transformers 4 passes over the factor.
        theirs["rope_scaling"]["attention_factor"] = scaling.amplitude
    return theirs


def _phis_scaling(config: ModelConfig) -> Settings | None:
    """Phi-3 has only LongRoPE, and transformers 4 takes it only with exactly three keys."""
    scaling = config.rope_scaling
    if not isinstance(scaling, LongRopeScaling):
        return None
    theirs: Settings = {"type": "longrope"}
    theirs |= scaling.model_dump(include={"short_factor", "long_factor"})
    factor = config.context_length / scaling.original_max_position_embeddings
    implied = scaling.model_copy(update={"factor": factor, "attention_factor": None})
    if not math.isclose(scaling.amplitude, implied.amplitude):
        theirs |= scaling.model_dump(include={"factor", "attention_factor"}, exclude_none=True)
    return theirs
