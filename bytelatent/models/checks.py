"""The keys of `model` that do not go together."""

from typing import TYPE_CHECKING

from bytelatent.models.moe.config import RoutingConfig
from bytelatent.models.rope_config import LongRopeScaling

if TYPE_CHECKING:
    from bytelatent.models.config import ModelConfig


def check_model(model: "ModelConfig") -> None:
    """Raises a `ValueError`."""
    _check_experts(model)
    _check_own_parts(model)
    _check_full_layers(model)
    for kind in {
        bool(model.window_of(n)): model.of_layer(n) for n in range(model.n_layers)
    }.values():
        _check_shapes(kind)
        _check_attention(kind)
        _check_positions(kind)
    _check_diffusion(model)
    _check_blt(model)


def _require(model: "ModelConfig", part: str, **needed: object) -> None:
    for key, value in needed.items():
        if getattr(model, key) != value:
            spelt = "null" if value is None else str(value).lower()
            raise ValueError(f"{part} needs model.{key}={spelt}.")


def _check_own_parts(model: "ModelConfig") -> None:
    if model.attention_part:
        _require(model, "model.attention_part", mla=None)
    if model.attention_part and "attention" not in model.mixers:
        raise ValueError("model.attention_part replaces attention, and model.mixers has none.")
    if model.feed_forward_part and len(model.expert_layers) == model.n_layers:
        raise ValueError("model.feed_forward_part replaces dense layers, and this model has none.")
    if len(model.mixers) > model.n_layers:
        raise ValueError(
            f"model.mixers lists {len(model.mixers)} layers, and model.n_layers={model.n_layers}. "
            "Shorten the one, or raise the other."
        )
    if model.own_mixers:
        mixer = f"The mixer {model.own_mixers[0]}"
        _require(model, mixer, kv_share_factor=None, diffusion=None, blt=None)
    if idle := model.part_options.keys() - model.own_parts:
        raise ValueError(
            f"model.part_options has {min(idle)}, which is no part of this model. Name it in "
            "model.mixers, model.attention_part or model.feed_forward_part."
        )


def _check_full_layers(model: "ModelConfig") -> None:
    if model.full_layers is None:
        return
    _require(model, "model.full_layers", mla=None, kv_share_factor=None)
    if len({model.window_of(layer) for layer in range(model.n_layers)}) == 1:
        raise ValueError(
            "model.full_layers needs layers with a window and layers without. "
            "Set model.sliding_window, and model.window_pattern to SF, say."
        )


def _check_diffusion(model: "ModelConfig") -> None:
    if model.diffusion is None:
        return
    _require(model, "Block diffusion", positions="rope", mla=None, kv_share_factor=None)
    if model.attn_impl == "xformers" or model.short_context:
        raise ValueError("Block diffusion has neither xformers nor LongRoPE. Turn that off.")


def _check_blt(model: "ModelConfig") -> None:
    if model.blt is None:
        return
    absent = dict.fromkeys(("moe", "mla", "kv_share_factor", "full_layers", "diffusion"))
    _require(model, "A BLT", **absent, positions="rope", rope_scaling=None, heads="vocabulary")
    for name in model.blt.stacks:
        try:
            check_model(model.of_stack(name))
        except ValueError as error:
            raise ValueError(f"In model.blt.{name}: {error}") from None


def _check_shapes(model: "ModelConfig") -> None:
    if model.head_dim is None and model.dim % model.n_heads:
        fitting = [n for n in range(1, model.dim + 1) if model.dim % (2 * n) == 0]
        nearest = sorted(sorted(fitting, key=lambda n: abs(n - model.n_heads))[:2])
        raise ValueError(
            f"model.n_heads={model.n_heads} does not divide model.dim={model.dim}. "
            f"Use {' or '.join(map(str, nearest)) or 'another number of'} heads, "
            "or set model.head_dim."
        )
    if model.n_heads % model.kv_heads:
        raise ValueError(
            f"model.n_kv_heads={model.kv_heads} does not divide model.n_heads={model.n_heads}. "
            "Use a divisor, or null for as many as query heads."
        )
    if model.ffn_dim and model.ffn_dim_multiplier:
        raise ValueError(
            "model.ffn_dim and model.ffn_dim_multiplier both set the feed-forward width. "
            "Set one of them to null."
        )
    if model.window_pattern != "S" and not model.sliding_window:
        raise ValueError("model.window_pattern needs a window. Set model.sliding_window.")


def _check_experts(model: "ModelConfig") -> None:
    if model.moe is None and model.routing != RoutingConfig():
        raise ValueError("model.routing does nothing without experts. Set model.moe.n_experts.")
    if model.moe and not model.expert_layers:
        raise ValueError(
            "No layer has experts. Change model.moe.first_dense, every or dense_layers, "
            "or set model.moe=null."
        )
    if model.moe and max(model.moe.dense_layers, default=0) >= model.n_layers:
        raise ValueError("model.moe.dense_layers counts from 0, and must stay below n_layers.")
    if model.moe and model.ffn_bias:
        raise ValueError("Experts have no biases. Set model.ffn_bias=false.")
    if model.moe and model.routing.bias_rate and not model.moe.selection_bias:
        raise ValueError(
            "model.routing.bias_rate has no bias to move. Set model.moe.selection_bias=true."
        )


def _check_attention(model: "ModelConfig") -> None:
    if model.qk_norm == "projection" and (model.norm != "rms" or model.norm_offset):
        raise ValueError("model.qk_norm=projection is a plain RMSNorm. With others, use head.")
    if model.mla is None:
        return
    plain = {"qk_norm": None, "kv_share_factor": None, "positions": "rope", "rope_fraction": 1}
    _require(model, "Latent attention", **plain, value_norm=False, values_from_keys=False)
    if model.kv_heads != model.n_heads:
        raise ValueError("Latent attention has a key for each head. Set model.n_kv_heads=null.")
    if model.mla.rope_dim >= model.head_width:
        raise ValueError(
            f"model.mla.rope_dim={model.mla.rope_dim} leaves nothing of a head of "
            f"{model.head_width} for the latent. Lower it, or raise model.head_dim."
        )


def _check_positions(model: "ModelConfig") -> None:
    if model.positions != "rope":
        rotary = ("rope_theta", "rope_fraction", "rope_frequency_share", "rope_scaling")
        for key in model.changed_keys(rotary):
            default = type(model).model_fields[key].default
            raise ValueError(
                f"model.{key} does nothing with model.positions={model.positions}. "
                f"Set it to {'null' if default is None else default}."
            )
    elif model.rotary_width % 2 or not model.rotary_width:
        raise ValueError(
            f"RoPE rotates pairs, but would get {model.rotary_width} dimensions of each head. "
            "Change model.head_dim, model.n_heads or model.rope_fraction for an even number."
        )
    if isinstance(scaling := model.rope_scaling, LongRopeScaling):
        pairs = model.rotary_width // 2
        if {len(scaling.short_factor), len(scaling.long_factor)} != {pairs}:
            raise ValueError(
                f"model.rope_scaling's short_factor and long_factor need {pairs} numbers "
                "each, one for each rotating pair."
            )
