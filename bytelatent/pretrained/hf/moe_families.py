"""The architectures with experts. A dotted key of ours lies in a section of the model's config."""

from bytelatent.pretrained.hf.dense_families import (
    ATTENTION_BIAS,
    IN_ATTENTION,
    LLAMA_KEYS,
    LLAMA_LINKS,
    QK_NORM_LINKS,
)
from bytelatent.pretrained.hf.family import LAYER, Family, Link, links_in

_OURS = f"{LAYER}feed_forward."
_PROJECTIONS = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
# For transformers' own training. Ours is set by model.routing.
_TRAINING = ("router_aux_loss_coef", "router_jitter_noise")


def _routed(theirs: str, **matrices: str) -> tuple[Link, ...]:
    experts = links_in(f"{LAYER}{theirs}experts.*.", f"{_OURS}experts.", **matrices)
    return links_in(LAYER + theirs, _OURS, gate="router") + experts


def _bias_in(theirs: str) -> Link:
    ours = (f"{_OURS}router.selection_bias",)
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

MOE_FAMILIES = {
    "mixtral": Family(
        "MixtralForCausalLM",
        _MIXTRAL_KEYS | {"sliding_window": ("sliding_window", None)},
        LLAMA_LINKS + _routed("block_sparse_moe.", w1="gate", w3="up", w2="down"),
        only={"attention_bias": False},
        unread=_TRAINING,
        rope_theta=1e6,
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
        (
            *LLAMA_LINKS,
            *_routed("mlp.", **_PROJECTIONS),
            *links_in(f"{LAYER}mlp.shared_expert.", f"{_OURS}shared.", **_PROJECTIONS),
            *links_in(f"{LAYER}mlp.", _OURS, shared_expert_gate="shared_gate"),
        ),
        fixed={"moe.shared_gate": True},
        unread=_TRAINING,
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
        LLAMA_LINKS + QK_NORM_LINKS + _routed("mlp.", **_PROJECTIONS),
        fixed={"qk_norm": "head"},
        only={"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0},
        unread=(*_TRAINING, "max_window_layers"),
        aliases={"num_local_experts": "num_experts"},
    ),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM",
        {key: value for key, value in LLAMA_KEYS.items() if key != "head_dim"}
        | ATTENTION_BIAS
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
            "kv_lora_rank": ("mla.kv_rank", 512),
            "q_lora_rank": ("mla.query_rank", 1536),
            "qk_rope_head_dim": ("mla.rope_dim", 64),
            "v_head_dim": ("mla.value_dim", 128),
            "rope_interleave": ("mla.rope_interleaved", True),
        },
        (
            *(link for link in LLAMA_LINKS if not link.theirs.endswith("q_proj")),
            Link(f"{LAYER}self_attn.q_proj", (f"{LAYER}attention.query",), has_query_latent=False),
            Link(f"{LAYER}self_attn.q_b_proj", (f"{LAYER}attention.query",), has_query_latent=True),
            *links_in(*IN_ATTENTION, q_a_proj="query_latent", q_a_layernorm="query_norm"),
            *links_in(*IN_ATTENTION, kv_a_proj_with_mqa="key_value_latent", kv_b_proj="key_value"),
            *links_in(*IN_ATTENTION, kv_a_layernorm="key_value_norm"),
            *_routed("mlp.", **_PROJECTIONS),
            _bias_in("mlp.gate."),
            *links_in(f"{LAYER}mlp.shared_experts.", f"{_OURS}shared.", **_PROJECTIONS),
        ),
        fixed={"moe.scoring": "sigmoid", "moe.selection_bias": True},
        only={"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
        stated=("scoring_func", "topk_method", "moe_layer_freq"),
        unread=(
            *("head_dim", "qk_head_dim", "ep_size", "aux_loss_alpha", "seq_aux"),
            *("num_nextn_predict_layers", "num_mtp_layers"),
        ),
        has_draft_layer=True,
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
            *_routed("block_sparse_moe.", w1="gate", w3="up", w2="down"),
            _bias_in("block_sparse_moe."),
        ),
        fixed={"qk_norm": "projection", "moe.scoring": "sigmoid", "moe.selection_bias": True},
        only={"use_qk_norm": True, "qk_norm_type": "per_layer", "use_routing_bias": True}
        | {"scoring_func": "sigmoid", "shared_intermediate_size": 0}
        | {f"layernorm_{part}_beta": 1 for part in ("full_attention", "linear_attention", "mlp")},
        stated=("scoring_func", "use_routing_bias", "use_qk_norm", "qk_norm_type"),
        # Of draft layers, which are left out, and of the MiniMax before it.
        unread=(
            *(*_TRAINING, "use_mtp", "num_mtp_modules", "mtp_transformer_layers"),
            *("mlp_intermediate_size", "shared_moe_mode"),
        ),
        rope_theta=5e6,
        has_draft_layer=True,
    ),
}
