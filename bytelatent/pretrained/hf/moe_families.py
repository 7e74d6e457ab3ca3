"""The architectures with experts. A dotted key of ours lies in a section of the model's config."""

from typing import Any

from bytelatent.models.config import ModelConfig
from bytelatent.pretrained.hf.dense_families import (
    ATTENTION_BIAS,
    IN_ATTENTION,
    LLAMA_KEYS,
    LLAMA_LINKS,
    QK_NORM_LINKS,
)
from bytelatent.pretrained.hf.expert_rules import (
    DeepSeekV2sChoice,
    DraftLayers,
    GlmsQkNorm,
    LatentHeads,
    NoLightningAttention,
    SharedExperts,
)
from bytelatent.pretrained.hf.family import LAYER, Family, Link, links_in, without
from bytelatent.pretrained.hf.layer_rules import QwensWindows, WindowInAllLayers, Windows
from bytelatent.pretrained.hf.rope_rules import MiniMaxsRope, Rope

FEED_FORWARD = f"{LAYER}feed_forward."
_PROJECTIONS = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
# For transformers' own training. Ours is set by model.routing.
TRAINING_KEYS = ("router_aux_loss_coef", "router_jitter_noise")


def routed(theirs: str, **matrices: str) -> tuple[Link, ...]:
    experts = links_in(f"{LAYER}{theirs}experts.*.", f"{FEED_FORWARD}experts.", **matrices)
    return links_in(LAYER + theirs, FEED_FORWARD, gate="router") + experts


def bias_in(theirs: str) -> Link:
    ours = (f"{FEED_FORWARD}router.selection_bias",)
    return Link(f"{LAYER}{theirs}e_score_correction_bias", ours, is_tensor=True)


_MIXTRAL_KEYS = LLAMA_KEYS | {
    "intermediate_size": ("moe.expert_dim ffn_dim", 14336),
    "num_key_value_heads": ("n_kv_heads", 8),
    "max_position_embeddings": ("max_seqlen", 131072),
    "rms_norm_eps": ("norm_eps", 1e-5),
    "num_local_experts": ("moe.n_experts", 8),
    "num_experts_per_tok": ("moe.top_k", 2),
}
_QWEN_KEYS = LLAMA_KEYS | {
    "vocab_size": ("vocab_size", 151936),
    "hidden_size": ("dim", 2048),
    "num_hidden_layers": ("n_layers", 24),
    "max_position_embeddings": ("max_seqlen", 32768),
    "sliding_window": ("sliding_window", 4096),
    "norm_topk_prob": ("moe.normalize", False),
    "decoder_sparse_step": ("moe.every", 1),
    "mlp_only_layers": ("moe.dense_layers", []),
}
QWEN_EXPERT_LINKS = (
    *routed("mlp.", **_PROJECTIONS),
    *links_in(f"{LAYER}mlp.shared_expert.", f"{FEED_FORWARD}shared.", **_PROJECTIONS),
    *links_in(f"{LAYER}mlp.", FEED_FORWARD, shared_expert_gate="shared_gate"),
)

_DEEPSEEK_KEYS = (
    without(LLAMA_KEYS, "head_dim")
    | ATTENTION_BIAS
    | {
        "kv_lora_rank": ("mla.kv_rank", 512),
        "q_lora_rank": ("mla.query_rank", 1536),
        "qk_rope_head_dim": ("mla.rope_dim", 64),
        "v_head_dim": ("mla.value_dim", 128),
    }
)
_DEEPSEEKS_UNREAD = ("head_dim", "qk_head_dim", "ep_size", "aux_loss_alpha", "seq_aux")
_QUERY = (f"{LAYER}attention.query",)


def _has_query_latent(model: ModelConfig) -> bool:
    return bool(model.mla and model.mla.query_rank)


_LATENT_LINKS = (
    *(link for link in LLAMA_LINKS if not link.theirs.endswith("q_proj")),
    Link(f"{LAYER}self_attn.q_proj", _QUERY, when=lambda model: not _has_query_latent(model)),
    Link(f"{LAYER}self_attn.q_b_proj", _QUERY, when=_has_query_latent),
    *links_in(*IN_ATTENTION, q_a_proj="query_latent", q_a_layernorm="query_norm"),
    *links_in(*IN_ATTENTION, kv_a_proj_with_mqa="key_value_latent", kv_b_proj="key_value"),
    *links_in(*IN_ATTENTION, kv_a_layernorm="key_value_norm"),
)
_DEEPSEEK_EXPERT_LINKS = (
    *routed("mlp.", **_PROJECTIONS),
    bias_in("mlp.gate."),
    *links_in(f"{LAYER}mlp.shared_experts.", f"{FEED_FORWARD}shared.", **_PROJECTIONS),
)
_DRAFT_LINKS = (
    *links_in(LAYER, LAYER, enorm="embedding_norm", hnorm="hidden_norm", eh_proj="projection"),
    Link(f"{LAYER}shared_head.norm", (f"{LAYER}norm",)),
    Link(f"{LAYER}embed_tokens", ("embedding",), is_copy=True),
    Link(f"{LAYER}shared_head.head", ("output",), is_copy=True),
    Link(f"{LAYER}shared_head.head", ("embedding",), is_copy=True, when=lambda m: m.weight_tying),
)


def all_experts(theirs: str, *ours: str, kind: str = "weight", **options: Any) -> Link:
    """One tensor of theirs that has every expert's matrices."""
    names = tuple(f"{FEED_FORWARD}experts.{name}.{kind}" for name in ours)
    return Link(LAYER + theirs, names, is_tensor=True, **options)


# gpt-oss has the gate in the even columns, and up in the odd ones.
_ALTERNATING: dict[str, Any] = {"repeats": lambda model: model.expert_width}

MOE_FAMILIES = {
    "mixtral": Family(
        "MixtralForCausalLM",
        _MIXTRAL_KEYS | {"sliding_window": ("sliding_window", None)},
        LLAMA_LINKS + routed("block_sparse_moe.", w1="gate", w3="up", w2="down"),
        only={"attention_bias": False},
        unread=TRAINING_KEYS,
        rules=(Rope(1e6),),
    ),
    "qwen2_moe": Family(
        "Qwen2MoeForCausalLM",
        _QWEN_KEYS
        | {
            "intermediate_size": ("ffn_dim", 5632),
            "num_attention_heads": ("n_heads", 16),
            "num_key_value_heads": ("n_kv_heads", 16),
            "qkv_bias": ("qkv_bias", True),
            "num_experts": ("moe.n_experts", 60),
            "num_experts_per_tok": ("moe.top_k", 4),
            "moe_intermediate_size": ("moe.expert_dim", 1408),
            "shared_expert_intermediate_size": ("moe.shared_dim", 5632),
        },
        LLAMA_LINKS + QWEN_EXPERT_LINKS,
        rules=(QwensWindows(alternate_before=True), Rope()),
        fixed={"moe.shared_gate": True},
        unread=TRAINING_KEYS,
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _QWEN_KEYS
        | ATTENTION_BIAS
        | {
            "intermediate_size": ("ffn_dim", 6144),
            "num_key_value_heads": ("n_kv_heads", 4),
            "num_experts": ("moe.n_experts", 128),
            "num_experts_per_tok": ("moe.top_k", 8),
            "moe_intermediate_size": ("moe.expert_dim", 768),
        },
        LLAMA_LINKS + QK_NORM_LINKS + routed("mlp.", **_PROJECTIONS),
        rules=(WindowInAllLayers(), Rope()),
        fixed={"qk_norm": "head"},
        only={"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0},
        unread=(*TRAINING_KEYS, "max_window_layers"),
        aliases={"num_local_experts": "num_experts"},
    ),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM",
        _DEEPSEEK_KEYS
        | {
            "vocab_size": ("vocab_size", 129280),
            "hidden_size": ("dim", 7168),
            "intermediate_size": ("ffn_dim", 18432),
            "num_hidden_layers": ("n_layers", 61),
            "num_attention_heads": ("n_heads", 128),
            "num_key_value_heads": ("n_kv_heads", 128),
            "max_position_embeddings": ("max_seqlen", 4096),
            "n_routed_experts": ("moe.n_experts", 256),
            "num_experts_per_tok": ("moe.top_k", 8),
            "moe_intermediate_size": ("moe.expert_dim", 2048),
            "routed_scaling_factor": ("moe.scale", 2.5),
            "norm_topk_prob": ("moe.normalize", True),
            "n_group": ("moe.n_groups", 8),
            "topk_group": ("moe.top_groups", 4),
            "first_k_dense_replace": ("moe.first_dense", 3),
            "rope_interleave": ("mla.rope_interleaved", True),
        },
        _LATENT_LINKS + _DEEPSEEK_EXPERT_LINKS,
        rules=(Rope(), LatentHeads(), SharedExperts(), DraftLayers()),
        fixed={"moe.scoring": "sigmoid", "moe.selection_bias": True},
        only={"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
        stated=("scoring_func", "topk_method", "moe_layer_freq"),
        unread=_DEEPSEEKS_UNREAD,
        has_draft_layer=True,
        draft_links=_DRAFT_LINKS,
    ),
    "minimax_m2": Family(
        "MiniMaxM2ForCausalLM",
        _MIXTRAL_KEYS
        | {
            "vocab_size": ("vocab_size", 200064),
            "hidden_size": ("dim", 3072),
            "intermediate_size": ("moe.expert_dim ffn_dim", 1536),
            "num_hidden_layers": ("n_layers", 62),
            "num_attention_heads": ("n_heads", 48),
            "head_dim": ("head_dim", 128),
            "max_position_embeddings": ("max_seqlen", 196608),
            "rms_norm_eps": ("norm_eps", 1e-6),
            "num_local_experts": ("moe.n_experts", 256),
            "num_experts_per_tok": ("moe.top_k", 8),
        },
        (
            *LLAMA_LINKS,
            *QK_NORM_LINKS,
            *routed("block_sparse_moe.", w1="gate", w3="up", w2="down"),
            bias_in("block_sparse_moe."),
        ),
        fixed={"qk_norm": "projection", "moe.scoring": "sigmoid", "moe.selection_bias": True},
        only={"use_qk_norm": True, "qk_norm_type": "per_layer", "use_routing_bias": True}
        | {"scoring_func": "sigmoid", "shared_intermediate_size": 0}
        | {f"layernorm_{part}_beta": 1 for part in ("full_attention", "linear_attention", "mlp")},
        stated=("scoring_func", "use_routing_bias", "use_qk_norm", "qk_norm_type"),
        # Of draft layers, which are left out, and of the MiniMax before it.
        unread=(
            *(*TRAINING_KEYS, "use_mtp", "num_mtp_modules", "mtp_transformer_layers"),
            *("mlp_intermediate_size", "shared_moe_mode"),
        ),
        rules=(MiniMaxsRope(5e6, fraction=1), NoLightningAttention()),
        has_draft_layer=True,
    ),
    "deepseek_v2": Family(
        "DeepseekV2ForCausalLM",
        _DEEPSEEK_KEYS
        | {
            "vocab_size": ("vocab_size", 102400),
            "n_routed_experts": ("moe.n_experts", 64),
            "num_experts_per_tok": ("moe.top_k", None),
            "moe_intermediate_size": ("moe.expert_dim", 1407),
            "routed_scaling_factor": ("moe.scale", 1.0),
            "first_k_dense_replace": ("moe.first_dense", 0),
        },
        _LATENT_LINKS + _DEEPSEEK_EXPERT_LINKS,
        rules=(Rope(), LatentHeads(), SharedExperts(usual=2), DeepSeekV2sChoice()),
        fixed={"moe.normalize": False},
        # transformers passes over norm_topk_prob, and DeepSeek's own code does not.
        only={"scoring_func": "softmax", "moe_layer_freq": 1, "norm_topk_prob": False}
        | {"mlp_bias": False},
        stated=("scoring_func", "moe_layer_freq", "norm_topk_prob"),
        unread=_DEEPSEEKS_UNREAD,
    ),
    "glm4_moe": Family(
        "Glm4MoeForCausalLM",
        LLAMA_KEYS
        | {
            "vocab_size": ("vocab_size", 151552),
            "intermediate_size": ("ffn_dim", 10944),
            "num_hidden_layers": ("n_layers", 46),
            "num_attention_heads": ("n_heads", 96),
            "num_key_value_heads": ("n_kv_heads", 8),
            "max_position_embeddings": ("max_seqlen", 131072),
            "rms_norm_eps": ("norm_eps", 1e-5),
            "attention_bias": ("qkv_bias", False),
            "n_routed_experts": ("moe.n_experts", 128),
            "num_experts_per_tok": ("moe.top_k", 8),
            "moe_intermediate_size": ("moe.expert_dim", 1408),
            "routed_scaling_factor": ("moe.scale", 1.0),
            "norm_topk_prob": ("moe.normalize", True),
            "n_group": ("moe.n_groups", 1),
            "topk_group": ("moe.top_groups", 1),
            "first_k_dense_replace": ("moe.first_dense", 1),
        },
        LLAMA_LINKS + QK_NORM_LINKS + _DEEPSEEK_EXPERT_LINKS,
        rules=(Rope(fraction=0.5), GlmsQkNorm(), SharedExperts(), DraftLayers()),
        has_reward_class=False,
        fixed={"moe.scoring": "sigmoid", "moe.selection_bias": True},
        has_draft_layer=True,
        draft_links=_DRAFT_LINKS,
    ),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        _MIXTRAL_KEYS
        | {
            "vocab_size": ("vocab_size", 201088),
            "hidden_size": ("dim", 2880),
            "intermediate_size": ("moe.expert_dim ffn_dim", 2880),
            "num_hidden_layers": ("n_layers", 36),
            "num_attention_heads": ("n_heads", 64),
            "head_dim": ("head_dim", 64),
            "attention_bias": ("qkv_bias attention_out_bias", True),
            "sliding_window": ("sliding_window", 128),
            "num_local_experts": ("moe.n_experts", 128),
            "num_experts_per_tok": ("moe.top_k", 4),
            "swiglu_limit": ("moe.swiglu_limit", 7.0),
        },
        (
            *LLAMA_LINKS,
            Link(f"{LAYER}self_attn.sinks", (f"{LAYER}attention.sinks.scores",), is_tensor=True),
            *links_in(f"{LAYER}mlp.", FEED_FORWARD, router="router"),
            all_experts("mlp.experts.gate_up_proj", "gate", "up", transposed=True, **_ALTERNATING),
            all_experts("mlp.experts.gate_up_proj_bias", "gate", "up", kind="bias", **_ALTERNATING),
            all_experts("mlp.experts.down_proj", "down", transposed=True),
            all_experts("mlp.experts.down_proj_bias", "down", kind="bias"),
        ),
        rules=(
            Windows(period=2),
            Rope(
                150_000.0,
                parameters={"rope_type": "yarn", "factor": 32.0, "truncate": False}
                | {"original_max_position_embeddings": 4096},
            ),
        ),
        fixed={"attention_sinks": True, "moe.biases": True},
        only={"swiglu_alpha": 1.702},
        unread=(*TRAINING_KEYS, "experts_per_token", "initial_context_length"),  # two copies
        aliases={"num_experts": "num_local_experts"},
    ),
}
