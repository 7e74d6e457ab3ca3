"""The architectures with recurrent layers."""

from dataclasses import replace

from bytelatent.models.config import ModelConfig
from bytelatent.pretrained.hf.dense_families import (
    ATTENTION_BIAS,
    LLAMA_KEYS,
    LLAMA_LINKS,
    QK_NORM_LINKS,
)
from bytelatent.pretrained.hf.expert_rules import GranitesFeedForward, NemotronsExperts
from bytelatent.pretrained.hf.family import LAYER, Family, Link, Multimodal, links_in, without
from bytelatent.pretrained.hf.hybrid_rules import (
    MAMBA,
    Expansion,
    GranitesMultipliers,
    GranitesPositions,
    StepLimits,
)
from bytelatent.pretrained.hf.layer_rules import Hybrid, NemotronsLayers
from bytelatent.pretrained.hf.moe_families import (
    FEED_FORWARD,
    QWEN_EXPERT_LINKS,
    TRAINING_KEYS,
    all_experts,
    bias_in,
    routed,
)
from bytelatent.pretrained.hf.rope_rules import Rope


def _in_mixer(*names: str) -> tuple[str, ...]:
    return tuple(f"{LAYER}mixer.{name}" for name in names)


def _recurrent_links(theirs: str) -> tuple[Link, ...]:
    """Those that Mamba-2 and Gated DeltaNet have in common."""
    return (
        *links_in(theirs, f"{LAYER}mixer.", norm="norm", out_proj="out"),
        Link(f"{theirs}A_log", _in_mixer("forgetting.log_rate"), is_tensor=True),
        Link(f"{theirs}dt_bias", _in_mixer("forgetting.step_bias"), is_tensor=True),
    )


def _mamba_links(theirs: str) -> tuple[Link, ...]:
    return (
        *_recurrent_links(theirs),
        Link(f"{theirs}in_proj", _in_mixer("gate", "value", "key", "query", "step")),
        Link(f"{theirs}conv1d", _in_mixer("value_conv", "key_conv", "query_conv")),
        Link(f"{theirs}D", _in_mixer("skip"), is_tensor=True),
    )


def _key_heads(model: ModelConfig) -> int:
    return model.mixer_options["gated_deltanet"].divided["n_key_heads"]


_DELTANET, _LINEAR = "part_options.gated_deltanet.", f"{LAYER}linear_attn."
_QWEN_KEYS = (
    LLAMA_KEYS
    | ATTENTION_BIAS
    | {
        "num_attention_heads": ("n_heads", 16),
        "head_dim": ("head_dim", 256),
        "max_position_embeddings": ("max_seqlen", 32768),
        "linear_conv_kernel_dim": (f"{_DELTANET}conv_size", 4),
        "linear_key_head_dim": (f"{_DELTANET}key_dim", 128),
        "linear_value_head_dim": (f"{_DELTANET}value_dim", 128),
        "linear_num_key_heads": (f"{_DELTANET}n_key_heads", 16),
        "linear_num_value_heads": (f"{_DELTANET}n_value_heads", 32),
    }
)
_QWEN_EXPERT_KEYS = {
    "hidden_size": ("dim", 2048),
    "num_key_value_heads": ("n_kv_heads", 2),
    "moe_intermediate_size": ("moe.expert_dim", 512),
    "shared_expert_intermediate_size": ("moe.shared_dim", 512),
}
_QWEN_LINKS = (
    *(link for link in LLAMA_LINKS + QK_NORM_LINKS if not link.theirs.endswith("q_proj")),
    Link(
        f"{LAYER}self_attn.q_proj",
        (f"{LAYER}attention.query", f"{LAYER}attention.output_gate"),
        repeats=lambda model: model.n_heads,
    ),
    *_recurrent_links(_LINEAR),
    Link(f"{_LINEAR}conv1d", _in_mixer("query_conv", "key_conv", "value_conv")),
)
_QWEN_BLOCK = {"norm_offset": True, "qk_norm": "head", "attention_gate": True}
_QWEN3_5 = Family(
    "Qwen3_5ForCausalLM",
    _QWEN_KEYS
    | {
        "vocab_size": ("vocab_size", 248320),
        "intermediate_size": ("ffn_dim", 12288),
        "num_key_value_heads": ("n_kv_heads", 4),
    },
    (
        *_QWEN_LINKS,
        Link(f"{_LINEAR}in_proj_qkv", _in_mixer("query", "key", "value")),
        *links_in(_LINEAR, f"{LAYER}mixer.", in_proj_z="gate", in_proj_b="strength"),
        *links_in(_LINEAR, f"{LAYER}mixer.", in_proj_a="step"),
    ),
    rules=(
        Hybrid("gated_deltanet", interval=4),
        # For text, the three axes of its multimodal RoPE have the same positions.
        Rope(fraction=0.25, unread=("mrope_section", "mrope_interleaved")),
    ),
    fixed=_QWEN_BLOCK,
    only={"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": []},
    unread=("mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"),
    reward_class="Qwen3_5TextForSequenceClassification",
    multimodal=Multimodal("qwen3_5", "Qwen3_5ForConditionalGeneration"),
    renames={"model.language_model.": "model."},
    left_out=("model.mtp.", "model.visual."),
)

# These choose kernels, precisions and initial values.
_MAMBAS_UNREAD = (
    *("chunk_size", "residual_in_fp32", "rescale_prenorm_residual", "time_step_rank"),
    *("time_step_min", "time_step_max", "time_step_floor"),
)
_MAMBA_KEYS = {
    "hidden_size": ("dim", 4096),
    "layer_norm_epsilon": ("norm_eps", 1e-5),
    "tie_word_embeddings": ("weight_tying", False),
    "n_groups": (f"{MAMBA}n_groups", 8),
    "conv_kernel": (f"{MAMBA}conv_size", 4),
    "use_conv_bias": (f"{MAMBA}conv_bias", True),
    "use_bias": (f"{MAMBA}projection_bias", False),
}
_MIXER = f"{LAYER}mixer."
_BACKBONE_LINKS = (
    *links_in(embeddings="embedding", norm_f="norm", lm_head="output"),
    *links_in(LAYER, LAYER, norm="attention_norm"),
    *_mamba_links(_MIXER),
)
_UNGATED = {"up_proj": "up", "down_proj": "down"}


def _granites_mlp(ours: str) -> tuple[Link, ...]:
    return (
        Link(f"{LAYER}shared_mlp.input_linear", (f"{ours}gate", f"{ours}up")),
        Link(f"{LAYER}shared_mlp.output_linear", (f"{ours}down",)),
    )


HYBRID_FAMILIES = {
    "qwen3_next": Family(
        "Qwen3NextForCausalLM",
        _QWEN_KEYS
        | _QWEN_EXPERT_KEYS
        | {
            "vocab_size": ("vocab_size", 151936),
            "intermediate_size": ("ffn_dim", 5632),
            "num_hidden_layers": ("n_layers", 48),
            "num_experts": ("moe.n_experts", 512),
            "num_experts_per_tok": ("moe.top_k", 10),
            "norm_topk_prob": ("moe.normalize", True),
            "decoder_sparse_step": ("moe.every", 1),
            "mlp_only_layers": ("moe.dense_layers", []),
        },
        (
            *_QWEN_LINKS,
            *QWEN_EXPERT_LINKS,
            Link(
                f"{_LINEAR}in_proj_qkvz",
                _in_mixer("query", "key", "value", "gate"),
                repeats=_key_heads,
            ),
            Link(f"{_LINEAR}in_proj_ba", _in_mixer("strength", "step"), repeats=_key_heads),
        ),
        rules=(Hybrid("gated_deltanet", interval=4), Rope(fraction=0.25)),
        fixed=_QWEN_BLOCK | {"moe.shared_gate": True},
        only={"use_sliding_window": False},
        unread=TRAINING_KEYS,
        left_out=("model.mtp.",),
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(
        _QWEN3_5,
        architecture="Qwen3_5MoeForCausalLM",
        keys=without(_QWEN3_5.keys, "intermediate_size")
        | _QWEN_EXPERT_KEYS
        | {
            "num_hidden_layers": ("n_layers", 40),
            "num_experts": ("moe.n_experts", 256),
            "num_experts_per_tok": ("moe.top_k", 8),
        },
        links=_QWEN3_5.links + QWEN_EXPERT_LINKS,
        other_links=(
            all_experts("mlp.experts.gate_up_proj", "gate", "up"),
            all_experts("mlp.experts.down_proj", "down"),
        ),
        fixed=_QWEN_BLOCK | {"moe.shared_gate": True},
        unread=_QWEN3_5.unread + TRAINING_KEYS,
        has_reward_class=False,
        multimodal=Multimodal("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
    ),
    "mamba2": Family(
        "Mamba2ForCausalLM",
        _MAMBA_KEYS
        | {
            "vocab_size": ("vocab_size", 32768),
            "num_hidden_layers": ("n_layers", 64),
            "max_position_embeddings": ("max_seqlen", 2048),  # which only we and servers read
            "num_heads": (f"{MAMBA}n_heads", 128),
            "head_dim": (f"{MAMBA}head_dim", 64),
            "state_size": (f"{MAMBA}state_dim", 128),
        },
        _BACKBONE_LINKS,
        prefix="backbone.",
        has_reward_class=False,
        rules=(Expansion("expand"), StepLimits()),
        fixed={"mixers": ["mamba2"], "feed_forwards": [False], "positions": "none"},
        only={"hidden_act": "silu", "rms_norm": True},
        # The converter from Mamba's own format writes these, and transformers reads none.
        unread=(
            *(*_MAMBAS_UNREAD, "intermediate_size", "norm_before_gate"),
            *("time_step_init_scheme", "time_step_scale"),
        ),
    ),
    "nemotron_h": Family(
        "NemotronHForCausalLM",
        _MAMBA_KEYS
        | {
            "vocab_size": ("vocab_size", 131072),
            "intermediate_size": ("ffn_dim", 21504),
            "num_attention_heads": ("n_heads", 32),
            "num_key_value_heads": ("n_kv_heads", 8),
            "head_dim": ("head_dim", 128),
            "max_position_embeddings": ("max_seqlen", 4096),
            "attention_dropout": ("attention_dropout", 0.0),
            "mlp_hidden_act": ("activation", "relu2"),
            "mlp_bias": ("ffn_bias", False),
            "mamba_num_heads": (f"{MAMBA}n_heads", 128),
            "mamba_head_dim": (f"{MAMBA}head_dim", 64),
            "ssm_state_size": (f"{MAMBA}state_dim", 128),
        },
        (
            *_BACKBONE_LINKS,
            *links_in(LAYER, LAYER, norm="feed_forward_norm"),
            *links_in(_MIXER, f"{LAYER}attention.", q_proj="query", k_proj="key"),
            *links_in(_MIXER, f"{LAYER}attention.", v_proj="value", o_proj="out"),
            *links_in(_MIXER, FEED_FORWARD, **_UNGATED),
            *links_in(f"{_MIXER}shared_experts.", f"{FEED_FORWARD}shared.", **_UNGATED),
            *routed("mixer.", **_UNGATED),
            bias_in("mixer.gate."),
        ),
        prefix="backbone.",
        has_reward_class=False,
        rules=(
            StepLimits(),
            NemotronsLayers(),
            NemotronsExperts(
                {
                    "n_routed_experts": ("n_experts", 8),
                    "num_experts_per_tok": ("top_k", 2),
                    "moe_intermediate_size": ("expert_dim", 7688),
                    "moe_shared_expert_intermediate_size": ("shared_dim", 7688),
                    "routed_scaling_factor": ("scale", 1.0),
                    "norm_topk_prob": ("normalize", True),
                    "n_group": ("n_groups", 1),
                    "topk_group": ("top_groups", 1),
                }
            ),
        ),
        fixed={"ffn_gated": False, "positions": "none"},
        only={"mamba_hidden_act": "silu", "attention_bias": False, "mamba_proj_bias": False}
        | {"n_shared_experts": 1, "hidden_dropout": 0},
        # Its attention has no RoPE, whatever the published files say of one.
        unread=(
            *(*_MAMBAS_UNREAD, "expand", "use_mamba_kernels", "mamba_ssm_cache_dtype"),
            *("num_logits_to_keep", "moe_shared_expert_overlap", "rms_norm_eps", "norm_eps"),
            *("num_nextn_predict_layers", "mtp_layers_block_type", "mtp_hybrid_override_pattern"),
            *("rope_theta", "partial_rotary_factor"),
            *("mamba_num_groups", "mamba_state_dim", "num_query_groups"),  # copies of other keys
        ),
        aliases={"attention_head_dim": "head_dim"},
        renames={"model.": "backbone."},
        left_out=("backbone.mtp.",),
    ),
    "granitemoehybrid": Family(
        "GraniteMoeHybridForCausalLM",
        without(LLAMA_KEYS, "intermediate_size")
        | ATTENTION_BIAS
        | {
            "embedding_multiplier": ("embedding_multiplier", 1.0),
            "mamba_n_heads": (f"{MAMBA}n_heads", 128),
            "mamba_d_head": (f"{MAMBA}head_dim", "auto"),
            "mamba_d_state": (f"{MAMBA}state_dim", 256),
            "mamba_n_groups": (f"{MAMBA}n_groups", 1),
            "mamba_d_conv": (f"{MAMBA}conv_size", 4),
            "mamba_conv_bias": (f"{MAMBA}conv_bias", True),
            "mamba_proj_bias": (f"{MAMBA}projection_bias", False),
        },
        (
            *(link for link in LLAMA_LINKS if ".mlp." not in link.theirs),
            *_mamba_links(f"{LAYER}mamba."),
            *_granites_mlp(FEED_FORWARD),
            *_granites_mlp(f"{FEED_FORWARD}shared."),
            Link(f"{LAYER}block_sparse_moe.router.layer", (f"{FEED_FORWARD}router",)),
            all_experts("block_sparse_moe.input_linear.weight", "gate", "up"),
            all_experts("block_sparse_moe.output_linear.weight", "down"),
        ),
        rules=(
            *(Expansion("mamba_expand", {"mamba_n_heads": 1}), StepLimits()),
            Hybrid("mamba2", names=("mamba", "attention")),
            *(GranitesFeedForward(), GranitesMultipliers(), GranitesPositions()),
        ),
        has_reward_class=False,
        only={"normalization_function": "rmsnorm"},
        unread=(*_MAMBAS_UNREAD, *TRAINING_KEYS, "mamba_chunk_size", "init_method"),
    ),
}
