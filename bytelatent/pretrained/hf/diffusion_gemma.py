"""DiffusionGemma's text model. Its vision tower is carried along, and never run."""

from typing import Any

from bytelatent.models.architecture import shortest_pattern
from bytelatent.models.config import ModelConfig
from bytelatent.pretrained.hf.dense_families import (
    ATTENTION_BIAS,
    IN_ATTENTION,
    LLAMA_KEYS,
    QK_NORM_LINKS,
)
from bytelatent.pretrained.hf.family import (
    FULL,
    LAYER,
    SLIDING,
    Dialect,
    Family,
    Link,
    Settings,
    links_in,
    sliding_layers,
)

_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
# transformers builds no DiffusionGemma without a vision tower, so one from scratch gets the least.
_NO_VISION = {"model_type": "gemma4_vision", "num_hidden_layers": 0, "patch_size": 1}
_NO_VISION |= {"hidden_size": 4, "head_dim": 4, "position_embedding_size": 1}
_NO_VISION |= {"num_attention_heads": 1, "num_key_value_heads": 1}
_FEED, _DECODER = f"{LAYER}feed_forward.", "decoder."


class _Nested(Dialect):
    def flatten(self, theirs: Settings) -> Settings:
        return {**theirs["text_config"], "canvas_length": theirs.get("canvas_length", 256)} | {
            "model_type": "diffusion_gemma",
            "quantization_config": theirs.get("quantization_config"),
        }

    def take(self, left: Settings, ours: Settings) -> Settings:
        layers = range(ours["n_layers"])
        kinds = left.pop("layer_types", None) or [SLIDING if (n + 1) % 6 else FULL for n in layers]
        is_sliding = [*sliding_layers(kinds, len(layers))[:-1], False]  # as transformers forces
        if left.get("use_bidirectional_attention") == "vision":
            del left["use_bidirectional_attention"]
        rope = left.pop("rope_parameters", None) or _ROPE
        full = _full_layers(left, is_sliding) | _rope(rope[FULL]) | {"values_from_keys": True}
        if not any(is_sliding):
            return full | {"sliding_window": None}
        pattern = {"window_pattern": shortest_pattern(is_sliding)}
        return pattern | _rope(rope[SLIDING]) | {f"full_layers.{k}": v for k, v in full.items()}

    def nest(self, theirs: Settings, config: ModelConfig) -> Settings:
        windows = list(map(config.window_of, range(config.n_layers)))
        full = config.of_layer(config.n_layers - 1)
        outer = {key: theirs.pop(key) for key in ("architectures", "model_type", "canvas_length")}
        theirs["final_logit_softcapping"] = config.logit_softcap or 30.0  # it cannot be off
        theirs |= {
            "sliding_window": config.sliding_window or config.context_length,
            "layer_types": [SLIDING if window else FULL for window in windows],
            "global_head_dim": full.head_width,
            "num_global_key_value_heads": full.kv_heads,
            "rope_parameters": {
                kind: {"rope_type": "proportional", "rope_theta": own.rope_theta}
                | {"partial_rotary_factor": own.rope_frequency_share}
                for kind, own in ((SLIDING, config), (FULL, full))
            },
            "pad_token_id": None,
        }
        return outer | {"text_config": theirs, "vision_config": _NO_VISION}

    def carried_settings(self, theirs: Settings) -> Settings:
        ours = ("text_config", "canvas_length", "quantization_config")
        return {key: value for key, value in theirs.items() if key not in ours}

    def blanks(self, config: ModelConfig) -> dict[str, tuple[int, ...]]:
        return {
            "model.encoder.embed_vision.embedding_projection.weight": (config.dim, 4),
            "model.encoder.vision_tower.patch_embedder.input_proj.weight": (4, 3),
            "model.encoder.vision_tower.patch_embedder.position_embedding_table": (2, 1, 4),
        }


def _full_layers(left: Settings, is_sliding: list[bool]) -> Settings:
    """Published files name the full layers' sizes once, and transformers saves them by layer."""
    sizes = {
        "head_dim": left.pop("global_head_dim", 512),
        "num_key_value_heads": left.pop("num_global_key_value_heads", None),
    }
    if (by_layer := left.pop("per_layer_config", None)) is not None:
        by_layer = {int(layer): changes for layer, changes in by_layer.items()}
        sizes = by_layer.get(len(is_sliding) - 1, {})
        expected = {n: sizes for n, slides in enumerate(is_sliding) if sizes and not slides}
        if by_layer != expected or sizes.keys() - {"head_dim", "num_key_value_heads"}:
            raise ValueError(
                "per_layer_config may change only the heads, of all full layers alike."
            )
    ours = {"head_dim": sizes.get("head_dim"), "n_kv_heads": sizes.get("num_key_value_heads")}
    return {key: value for key, value in ours.items() if value}


def _rope(theirs: Any) -> Settings:
    rest = dict(theirs)
    kind, theta = rest.pop("rope_type", "default"), rest.pop("rope_theta")
    share = rest.pop("partial_rotary_factor", 1.0)
    if rest not in ({}, {"factor": 1}) or not (
        kind == "proportional" or (kind, share) == ("default", 1)
    ):
        raise ValueError(f"the rope_parameters {theirs} are not supported.")
    return {"rope_theta": theta, "rope_frequency_share": share}


def _tensor(theirs: str, *ours: str, **options: Any) -> Link:
    return Link(theirs, ours, is_tensor=True, **options)


_LAYER_LINKS = (
    *links_in(*IN_ATTENTION, q_proj="query", k_proj="key", v_proj="value", o_proj="out"),
    *QK_NORM_LINKS,
    *links_in(
        *(LAYER, LAYER),
        input_layernorm="attention_norm",
        post_attention_layernorm="attention_post_norm",
        post_feedforward_layernorm_1="feed_forward_post_norm.shared",
        post_feedforward_layernorm_2="feed_forward_post_norm.routed",
        post_feedforward_layernorm="feed_forward_post_norm.both",
    ),
    *links_in(f"{LAYER}mlp.", f"{_FEED}shared.", gate_proj="gate", up_proj="up", down_proj="down"),
    *links_in(f"{LAYER}router.", _FEED, proj="router"),
    _tensor(f"{LAYER}router.scale", f"{_FEED}router_gain"),
    _tensor(f"{LAYER}pre_feedforward_layernorm.weight", f"{_FEED}shared_gain"),
    _tensor(f"{LAYER}pre_feedforward_layernorm_2.weight", f"{_FEED}experts_gain"),
    _tensor(
        f"{LAYER}experts.gate_up_proj", f"{_FEED}experts.gate.weight", f"{_FEED}experts.up.weight"
    ),
    _tensor(
        *(f"{LAYER}experts.down_proj", f"{_FEED}experts.down.weight"),
        scaled_by=f"{_DECODER}{LAYER}router.per_expert_scale",
    ),
    _tensor(f"{LAYER}layer_scalar", f"{LAYER}canvas_scale"),
)
_OUTER_LINKS = (
    *links_in(embed_tokens="embedding", norm="norm"),
    *links_in("self_conditioning.", "canvas.", pre_norm="guess_norm"),
    *links_in(
        "self_conditioning.",
        "canvas.conditioning.",
        gate_proj="gate",
        up_proj="up",
        down_proj="down",
    ),
)

DIFFUSION_GEMMA = Family(
    "DiffusionGemmaForBlockDiffusion",
    {
        key: value
        for key, value in LLAMA_KEYS.items()
        if key not in ("hidden_act", "tie_word_embeddings")
    }
    | ATTENTION_BIAS
    | {
        "vocab_size": ("vocab_size", 262144),
        "hidden_size": ("dim", 2304),
        "intermediate_size": ("ffn_dim moe.shared_dim", 9216),
        "num_hidden_layers": ("n_layers", 30),
        "num_attention_heads": ("n_heads", 8),
        "num_key_value_heads": ("n_kv_heads", 4),
        "head_dim": ("head_dim", 256),
        "hidden_activation": ("activation", "gelu_pytorch_tanh"),
        "max_position_embeddings": ("max_seqlen", 131072),
        "sliding_window": ("sliding_window", 512),
        "final_logit_softcapping": ("logit_softcap", 30.0),
        "num_experts": ("moe.n_experts", None),
        "top_k_experts": ("moe.top_k", None),
        "moe_intermediate_size": ("moe.expert_dim", None),
        "canvas_length": ("diffusion.canvas_length", 256),
    },
    (
        *(link._replace(theirs=_DECODER + link.theirs) for link in _OUTER_LINKS + _LAYER_LINKS),
        _tensor(f"encoder.language_model.{LAYER}layer_scalar", f"{LAYER}clean_scale"),
    ),
    fixed={
        "weight_tying": True,
        "attention_scale": 1.0,
        "qk_norm": "head",
        "value_norm": True,
        "post_norms": True,
        "embedding_multiplier": "sqrt_dim",
        "moe.branch_norms": True,
        "diffusion.canvas_marker": "norm",
        "diffusion.layer_scales": True,
    },
    only={"tie_word_embeddings": True},
    dialect=_Nested(),
    carried=("model.encoder.vision_tower.", "model.encoder.embed_vision."),
)
