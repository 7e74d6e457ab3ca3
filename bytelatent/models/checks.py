"""The keys of `model` that do not go together."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from bytelatent.models.network import require
from bytelatent.models.rope_config import LongRopeScaling

if TYPE_CHECKING:
    from bytelatent.models.config import ModelConfig

# These are refused where no layer attends.
_OF_ATTENTION = (
    *("sliding_window", "full_layers", "mla", "attention_softcap", "attention_gate"),
    *("attention_sinks", "rope_layers", "value_embedding_every"),
)
# These get only a warning, since a preset has them and should take any mixer.
_USUAL_IN_ATTENTION = (
    *("n_heads", "n_kv_heads", "head_dim", "qk_norm", "value_norm", "values_from_keys"),
    *("attention_scale", "qkv_bias", "attention_out_bias", "window_pattern"),
    *("rope_theta", "rope_fraction", "rope_frequency_share", "rope_scaling"),
)
_USUAL_IN_FEED_FORWARDS = ("ffn_dim", "ffn_dim_multiplier", "activation", "ffn_gated")


def check_model(model: "ModelConfig") -> None:
    """Raises a `ValueError`."""
    _check_own_parts(model)
    _check_blocks(model)
    _check_full_layers(model)
    _check_shortcuts(model)
    _check_norms_and_initial_values(model)
    kinds = {bool(model.window_of(n)): model.of_layer(n) for n in model.attention_layers}
    _check_feed_forward(model)
    for kind in kinds.values():
        _check_shapes(kind)
        _check_attention(kind)
        _check_positions(kind)
    model.network.check(model)
    for name, stack in model.network.other_stacks(model).items():
        try:
            check_model(stack)
        except ValueError as error:
            raise ValueError(f"In model.{model.network.name}.{name}: {error}") from None


def idle_key_warnings(model: "ModelConfig") -> Iterator[str]:
    """For the keys of a kind of layer that the model does not have."""
    if not model.attention_layers and (idle := model.changed_keys(_USUAL_IN_ATTENTION)):
        yield (
            f"No layer attends, so these keys of model do nothing: {', '.join(idle)}. "
            "A mixer's own sizes go under model.part_options."
        )
    if not model.feed_forward_layers and (idle := model.changed_keys(_USUAL_IN_FEED_FORWARDS)):
        yield f"No layer has a feed-forward, so these keys of model do nothing: {', '.join(idle)}."


def _check_own_parts(model: "ModelConfig") -> None:
    if model.attention_part:
        require(model, "model.attention_part", mla=None)
    if model.attention_part and "attention" not in model.mixers:
        raise ValueError("model.attention_part replaces attention, and model.mixers has none.")
    if model.feed_forward_part and not model.dense_layers:
        raise ValueError("model.feed_forward_part replaces dense layers, and this model has none.")
    if idle := model.part_options.keys() - {*model.own_parts, *model.recurrent_mixers}:
        raise ValueError(
            f"model.part_options has {min(idle)}, which is no part of this model. Name it in "
            "model.mixers, model.attention_part or model.feed_forward_part."
        )


def _check_blocks(model: "ModelConfig") -> None:
    for key in ("mixers", "feed_forwards", "rope_layers"):
        if (listed := len(getattr(model, key))) > model.n_layers:
            raise ValueError(
                f"model.{key} lists {listed} layers, and model.n_layers={model.n_layers}. "
                "Shorten the one, or raise the other."
            )
    plain = {"kv_share_factor": None, **dict.fromkeys(model.network_sections)}
    for name in set(model.mixers) - {"attention"}:
        require(model, f"The mixer {name}", **plain)
    for key in model.changed_keys(("feed_forwards", "rope_layers", "attention_sinks")):
        require(model, f"model.{key}", **plain)
    for layer in range(model.n_layers):
        if model.mixer_of(layer) == "none" and not model.has_feed_forward(layer):
            raise ValueError(
                f"Layer {layer} has neither a mixer nor a feed-forward. "
                "Change model.mixers or model.feed_forwards."
            )
    _ = model.mixer_options  # which checks them
    if not model.attention_layers:
        _refuse_idle(model, _OF_ATTENTION, "no layer attends")
        if model.positions == "alibi":
            _refuse_idle(model, ("positions",), "no layer attends")
        if model.attention_dropout:
            _refuse_idle(model, ("attention_dropout",), "no layer attends")
    if not model.feed_forward_layers:
        _refuse_idle(model, ("ffn_bias",), "no layer has a feed-forward")


def _refuse_idle(model: "ModelConfig", keys: tuple[str, ...], cause: str) -> None:
    for key in model.changed_keys(keys):
        raise ValueError(f"model.{key} does nothing, since {cause}. Leave it out.")


def _check_full_layers(model: "ModelConfig") -> None:
    if model.full_layers is None:
        return
    require(model, "model.full_layers", mla=None, kv_share_factor=None)
    if len({model.window_of(layer) for layer in range(model.n_layers)}) == 1:
        raise ValueError(
            "model.full_layers needs layers with a window and layers without. "
            "Set model.sliding_window, and model.window_pattern to SF, say."
        )


def _check_shortcuts(model: "ModelConfig") -> None:
    # The other networks run their blocks in an order of their own, and not on one row of tokens.
    shortcuts = ("value_embedding_every", "residual_scalars", "smear", "bigram_rows")
    for key in model.changed_keys(shortcuts):
        require(model, f"model.{key}", **dict.fromkeys(model.network_sections))
    if model.value_embedding_every:
        require(model, "model.value_embedding_every", mla=None, kv_share_factor=None)
        if not any(map(model.has_value_embedding, range(model.n_layers))):
            raise ValueError(
                "model.value_embedding_every meets no layer that attends. Set it to 1 or to null."
            )


def _check_norms_and_initial_values(model: "ModelConfig") -> None:
    if not model.norm_gains:
        require(model, "model.norm_gains=false", norm="rms", norm_offset=False)
        if model.qk_norm == "projection":
            raise ValueError("model.norm_gains=false needs model.qk_norm=head, or null.")
    if not model.pre_norms:
        require(model, "model.pre_norms=false", post_norms=True)
        if model.moe and model.moe.branch_norms:
            raise ValueError("model.moe.branch_norms needs model.pre_norms=true.")
    if model.init_zero_outputs:
        # A norm would blow the first small outputs up to full size.
        require(model, "model.init_zero_outputs", init_depth_scaled=False, post_norms=False)
    if model.init_head_std:
        require(model, "model.init_head_std", weight_tying=False, mup_base_dim=None)


def _check_feed_forward(model: "ModelConfig") -> None:
    if model.ffn_dim and model.ffn_dim_multiplier:
        raise ValueError(
            "model.ffn_dim and model.ffn_dim_multiplier both set the feed-forward width. "
            "Set one of them to null."
        )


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
    if model.window_pattern != "S" and not model.sliding_window:
        raise ValueError("model.window_pattern needs a window. Set model.sliding_window.")


def _check_attention(model: "ModelConfig") -> None:
    if model.qk_norm == "projection" and (model.norm != "rms" or model.norm_offset):
        raise ValueError("model.qk_norm=projection is a plain RMSNorm. With others, use head.")
    if model.mla is None:
        return
    plain = {"qk_norm": None, "kv_share_factor": None, "positions": "rope", "rope_fraction": 1}
    require(model, "Latent attention", **plain, value_norm=False, values_from_keys=False)
    require(model, "Latent attention", attention_gate=False, attention_sinks=False)
    if not all(model.rope_layers):
        raise ValueError("Latent attention needs RoPE in every layer. Leave out model.rope_layers.")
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
        for key in model.changed_keys((*rotary, "rope_layers")):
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
