"""config.json, both ways. No setting is passed over unless it is known to change nothing."""

import math
import re
from typing import Any

from pydantic import ValidationError

from bytelatent.core.errors import UserError
from bytelatent.core.nested import merged_at
from bytelatent.models.config import ModelConfig, dotted
from bytelatent.models.rope_config import LongRopeScaling
from bytelatent.pretrained.hf.families import FAMILIES, family_names, find_family, is_family
from bytelatent.pretrained.hf.family import Family, Settings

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
# These refuse heads that do not divide the width, even if they are given a head's own.
_WITH_EVEN_HEADS = ("llama", "gemma2", "gemma3_text", "deepseek_v2")
_OF_ATTENTION = re.compile(r"n_heads|n_kv_heads|head_dim|positions|attention_.*|rope_.*|qkv?_.*")
_OF_FEED_FORWARD = re.compile(r"activation|ffn_.*")


def read_settings(theirs: Any, origin: str) -> ModelConfig:
    """`origin` names the file in errors."""
    theirs = text_settings(theirs)
    name = theirs.get("model_type") if isinstance(theirs, dict) else None
    if not isinstance(name, str) or not is_family(name):
        raise UserError(
            f"{origin} has the model_type {name!r}, which is not supported. "
            f"These are: {', '.join(family_names())}. A plugin can add one."
        )
    family = find_family(name)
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
    if fp8_block(left) or _is_mxfp4(left):
        del left["quantization_config"]
    if left.get("quantization_config"):
        raise UserError(
            f"{origin} has a quantization_config other than fp8 with a weight_block_size, "
            "or mxfp4. "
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


def text_settings(theirs: Any) -> Any:
    """Of a multimodal model, those of its text. Any others stay as they are."""
    model_type = theirs.get("model_type") if isinstance(theirs, dict) else None
    for name, family in FAMILIES.items():
        if family.multimodal and family.multimodal.model_type == model_type:
            shared = ("tie_word_embeddings", "quantization_config", "eos_token_id")
            text = dict(theirs.get("text_config") or {})
            text |= {key: theirs[key] for key in shared if key in theirs}
            classes = theirs.get("architectures") or []
            same = {family.multimodal.architecture: family.architecture}
            return text | {"model_type": name, "architectures": [same.get(c, c) for c in classes]}
    return theirs


def _is_mxfp4(theirs: Settings) -> bool:
    settings = theirs.get("quantization_config")
    return isinstance(settings, dict) and settings.get("quant_method") == "mxfp4"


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
    family = find_family(name)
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
    for rule in family.rules:
        ours |= rule.read(left, ours)
    return _nested(ours)


def _nested(flat: Settings) -> Settings:
    """A section exists only if one of its keys is set."""
    ours: Settings = {}
    for key, value in flat.items():
        if value is not None or "." not in key:
            ours = merged_at(ours, key.split("."), value)
    return ours


def write_settings(config: ModelConfig) -> Settings:
    """For the first family that expresses the model, which reading the result back proves."""
    misfits = {}
    for name in sorted(family_names(), key=lambda name: name != config.family):
        family = find_family(name)
        has_sections = all(getattr(config, section) for section in family.sections)
        if not has_sections or (name in _WITH_EVEN_HEADS and config.dim % config.n_heads):
            continue
        try:
            theirs = _nearest_settings(name, config)
            misfits[name] = _differences(config, read_settings(theirs, name))
        except UserError:  # its heads do not fit this family's rules
            continue
        except ValueError as error:
            misfits[name] = [str(error)]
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


def _differences(wanted: ModelConfig, got: ModelConfig) -> list[str]:
    """The settings of `wanted` that `got` does not have."""

    def are_equal(first: Any, second: Any) -> bool:
        are_floats = isinstance(first, float) and isinstance(second, float)
        return math.isclose(first, second, rel_tol=1e-12) if are_floats else first == second

    ours, theirs = _in_effect(wanted), _in_effect(got)
    return [f"model.{key}={ours[key]}" for key in ours if not are_equal(ours[key], theirs.get(key))]


def _in_effect(config: ModelConfig) -> Settings:
    """Its trunk's architecture, less the keys of parts that it lacks."""
    # LongRoPE's factor only sets an amplitude, which has several spellings.
    if isinstance(scaling := config.rope_scaling, LongRopeScaling):
        same = {"factor": 1.0, "attention_factor": round(scaling.amplitude, 9)}
        config = config.model_copy(update={"rope_scaling": scaling.model_copy(update=same)})
    idle = [re.compile(r"mtp\..*")]
    idle += [] if config.attention_layers else [_OF_ATTENTION]
    idle += [] if config.feed_forward_layers else [_OF_FEED_FORWARD]
    settings = dotted(config.architecture())
    return {key: settings[key] for key in settings if not any(each.fullmatch(key) for each in idle)}


def _nearest_settings(name: str, config: ModelConfig) -> Settings:
    family = find_family(name)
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
    if config.heads == "value" and family.has_reward_class:
        theirs |= {"architectures": [family.scoring_architecture], "id2label": {"0": "reward"}}
    for key, (our_keys, default) in family.keys.items():
        value = ours.get(our_keys.split()[0], default)  # It may lack one of the family's mixers.
        is_needed = our_keys.startswith(("part_options.", "moe."))
        theirs[key] = default if value is None and is_needed else value
        if our_keys.endswith("dropout"):
            theirs[key] = value or 0.0
    theirs |= {key: family.only[key] for key in family.stated}
    if family.dialect:
        return family.dialect.nest(theirs, config)
    if name == "gpt2":
        theirs["n_ctx"] = config.context_length  # llama.cpp's name for it
    for rule in family.rules:
        theirs |= rule.write(config)
    return theirs
