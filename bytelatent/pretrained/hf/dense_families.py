"""The architectures without experts."""

from bytelatent.pretrained.hf.family import LAYER, Family, Link, Multimodal, links_in, without
from bytelatent.pretrained.hf.layer_rules import QwensWindows, SmolLm3sLayers, Windows
from bytelatent.pretrained.hf.rope_rules import PhisRope, Rope, RopeByLayerType

_QKV = tuple(f"{LAYER}attention.{name}" for name in ("query", "key", "value"))

LLAMA_KEYS = {
    "vocab_size": ("vocab_size", 32000),
    "hidden_size": ("dim", 4096),
    "intermediate_size": ("ffn_dim", 11008),
    "num_hidden_layers": ("n_layers", 32),
    "num_attention_heads": ("n_heads", 32),
    "num_key_value_heads": ("n_kv_heads", None),
    "head_dim": ("head_dim", None),
    "hidden_act": ("activation", "silu"),
    "max_position_embeddings": ("max_seqlen", 2048),
    "rms_norm_eps": ("norm_eps", 1e-6),
    "tie_word_embeddings": ("weight_tying", False),
    "attention_dropout": ("attention_dropout", 0.0),
}
ATTENTION_BIAS = {"attention_bias": ("qkv_bias attention_out_bias", False)}
_QWEN_KEYS = LLAMA_KEYS | {
    "vocab_size": ("vocab_size", 151936),
    "intermediate_size": ("ffn_dim", 22016),
    "num_key_value_heads": ("n_kv_heads", 32),
    "max_position_embeddings": ("max_seqlen", 32768),
    "sliding_window": ("sliding_window", 4096),
}
OUTER_LINKS = links_in(embed_tokens="embedding", norm="norm", lm_head="output")
_PRE_NORM_LINKS = links_in(
    LAYER, LAYER, input_layernorm="attention_norm", post_attention_layernorm="feed_forward_norm"
)
IN_ATTENTION = (f"{LAYER}self_attn.", f"{LAYER}attention.")
_IN_FEED_FORWARD = (f"{LAYER}mlp.", f"{LAYER}feed_forward.")
_PROJECTION_LINKS = (
    *links_in(*IN_ATTENTION, q_proj="query", k_proj="key", v_proj="value", o_proj="out"),
    *links_in(*_IN_FEED_FORWARD, gate_proj="gate", up_proj="up", down_proj="down"),
)
LLAMA_LINKS = OUTER_LINKS + _PRE_NORM_LINKS + _PROJECTION_LINKS
QK_NORM_LINKS = links_in(*IN_ATTENTION, q_norm="query_norm", k_norm="key_norm")
_GPT_BLOCK = {
    "norm": "layer",
    "ffn_gated": False,
    "qkv_bias": True,
    "attention_out_bias": True,
    "ffn_bias": True,
}
_NO_BIASES = {"attention_bias": False, "mlp_bias": False}
_GEMMA_KEYS = (
    without(LLAMA_KEYS, "hidden_act")
    | ATTENTION_BIAS
    | {
        "vocab_size": ("vocab_size", 256000),
        "hidden_size": ("dim", 2304),
        "intermediate_size": ("ffn_dim", 9216),
        "num_hidden_layers": ("n_layers", 26),
        "num_attention_heads": ("n_heads", 8),
        "num_key_value_heads": ("n_kv_heads", 4),
        "head_dim": ("head_dim", 256),
        "hidden_activation": ("activation", "gelu_pytorch_tanh"),
        "max_position_embeddings": ("max_seqlen", 8192),
        "tie_word_embeddings": ("weight_tying", True),
        "sliding_window": ("sliding_window", 4096),
        "query_pre_attn_scalar": ("attention_scale", 256),
        "final_logit_softcapping": ("logit_softcap", 30.0),
    }
)
_POST_NORM_LINKS = links_in(
    *(LAYER, LAYER),
    post_attention_layernorm="attention_post_norm",
    post_feedforward_layernorm="feed_forward_post_norm",
)
_GEMMA_LINKS = (
    *(OUTER_LINKS + _PROJECTION_LINKS + _POST_NORM_LINKS),
    *links_in(
        *(LAYER, LAYER),
        input_layernorm="attention_norm",
        pre_feedforward_layernorm="feed_forward_norm",
    ),
)
_GEMMA_BLOCK = {"norm_offset": True, "post_norms": True, "embedding_multiplier": "sqrt_dim"}
_OLMO_KEYS = (
    LLAMA_KEYS
    | ATTENTION_BIAS
    | {"vocab_size": ("vocab_size", 50304), "rms_norm_eps": ("norm_eps", 1e-5)}
)
_OLMO_LINKS = OUTER_LINKS + _PROJECTION_LINKS + _POST_NORM_LINKS + QK_NORM_LINKS
_OLMO_BLOCK = {"pre_norms": False, "post_norms": True, "qk_norm": "projection"}

DENSE_FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        LLAMA_KEYS | ATTENTION_BIAS | {"mlp_bias": ("ffn_bias", False)},
        LLAMA_LINKS,
        rules=(Rope(),),
        only={"rope_interleaved": False},
        unread=("is_llama_config",),
    ),
    "mistral": Family(
        "MistralForCausalLM",
        LLAMA_KEYS
        | {
            "intermediate_size": ("ffn_dim", 14336),
            "num_key_value_heads": ("n_kv_heads", 8),
            "max_position_embeddings": ("max_seqlen", 131072),
            "sliding_window": ("sliding_window", 4096),
        },
        LLAMA_LINKS,
        rules=(Rope(),),
        only=_NO_BIASES,
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        _QWEN_KEYS,
        LLAMA_LINKS,
        rules=(QwensWindows(), Rope()),
        fixed={"qkv_bias": True},
        only={"use_mrope": False},
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _QWEN_KEYS | ATTENTION_BIAS | {"head_dim": ("head_dim", 128)},
        LLAMA_LINKS + QK_NORM_LINKS,
        rules=(QwensWindows(), Rope()),
        fixed={"qk_norm": "head"},
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        _GEMMA_KEYS | {"attn_logit_softcapping": ("attention_softcap", 50.0)},
        _GEMMA_LINKS,
        rules=(Windows(period=2), Rope()),
        fixed=_GEMMA_BLOCK,
        only={"use_bidirectional_attention": False},
        unread=("hidden_act", "sliding_window_size"),  # copies that transformers does not read
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        LLAMA_KEYS
        | {
            "vocab_size": ("vocab_size", 32064),
            "hidden_size": ("dim", 3072),
            "intermediate_size": ("ffn_dim", 8192),
            "max_position_embeddings": ("max_seqlen", 4096),
            "rms_norm_eps": ("norm_eps", 1e-5),
            "sliding_window": ("sliding_window", None),
            "resid_pdrop": ("residual_dropout", 0.0),
            "embd_pdrop": ("embedding_dropout", 0.0),
        },
        (
            *OUTER_LINKS,
            *_PRE_NORM_LINKS,
            Link(f"{LAYER}self_attn.qkv_proj", _QKV),
            Link(
                f"{LAYER}mlp.gate_up_proj",
                (f"{LAYER}feed_forward.gate", f"{LAYER}feed_forward.up"),
            ),
            *links_in(*IN_ATTENTION, o_proj="out"),
            *links_in(*_IN_FEED_FORWARD, down_proj="down"),
        ),
        rules=(PhisRope(fraction=1),),
        only=_NO_BIASES | {"lm_head_bias": False, "full_attn_mod": 1, "interpolate_factor": 1},
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        {
            "vocab_size": ("vocab_size", 50257),
            "n_positions": ("max_seqlen", 1024),
            "n_embd": ("dim", 768),
            "n_layer": ("n_layers", 12),
            "n_head": ("n_heads", 12),
            "n_inner": ("ffn_dim", None),
            "activation_function": ("activation", "gelu_new"),
            "layer_norm_epsilon": ("norm_eps", 1e-5),
            "tie_word_embeddings": ("weight_tying", True),
            "embd_pdrop": ("embedding_dropout", 0.1),
            "attn_pdrop": ("attention_dropout", 0.1),
            "resid_pdrop": ("residual_dropout", 0.1),
        },
        (
            *links_in(wte="embedding", wpe="position_embedding", ln_f="norm", lm_head="output"),
            *links_in("h.{}.", LAYER, ln_1="attention_norm", ln_2="feed_forward_norm"),
            Link("h.{}.attn.c_attn", _QKV, transposed=True),
            Link("h.{}.attn.c_proj", (f"{LAYER}attention.out",), transposed=True),
            Link("h.{}.mlp.c_fc", (f"{LAYER}feed_forward.up",), transposed=True),
            Link("h.{}.mlp.c_proj", (f"{LAYER}feed_forward.down",), transposed=True),
        ),
        prefix="transformer.",
        fixed=_GPT_BLOCK | {"positions": "learned", "multiple_of": 1},
        only={
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "add_cross_attention": False,
        },
        unread=("n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn"),
    ),
    "bloom": Family(
        "BloomForCausalLM",
        {
            "vocab_size": ("vocab_size", 250880),
            "hidden_size": ("dim", 64),
            "n_layer": ("n_layers", 2),
            "n_head": ("n_heads", 8),
            "seq_length": ("max_seqlen", 2048),
            "layer_norm_epsilon": ("norm_eps", 1e-5),
            "tie_word_embeddings": ("weight_tying", True),
            "attention_dropout": ("attention_dropout", 0.0),
            "hidden_dropout": ("residual_dropout", 0.0),
        },
        (
            *links_in(word_embeddings="embedding", word_embeddings_layernorm="embedding_norm"),
            *links_in(ln_f="norm", lm_head="output"),
            *links_in(
                *("h.{}.", LAYER),
                input_layernorm="attention_norm",
                post_attention_layernorm="feed_forward_norm",
            ),
            Link("h.{}.self_attention.query_key_value", _QKV, repeats=lambda model: model.n_heads),
            Link("h.{}.self_attention.dense", (f"{LAYER}attention.out",)),
            *links_in(
                "h.{}.mlp.", f"{LAYER}feed_forward.", dense_h_to_4h="up", dense_4h_to_h="down"
            ),
        ),
        prefix="transformer.",
        fixed=_GPT_BLOCK
        | {
            "positions": "alibi",
            "embedding_norm": True,
            "activation": "gelu_tanh",
            "multiple_of": 1,
        },
        only={"apply_residual_connection_post_layernorm": False, "slow_but_exact": False},
        # Megatron's kernel switches.
        unread=(
            *("attention_softmax_in_fp32", "bias_dropout_fusion", "masked_softmax_fusion"),
            *("offset_alibi", "skip_bias_add", "skip_bias_add_qkv"),
        ),
        aliases={
            "n_embed": "hidden_size",
            "num_attention_heads": "n_head",
            "num_hidden_layers": "n_layer",
        },
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        _GEMMA_KEYS
        | {
            "vocab_size": ("vocab_size", 262208),
            "max_position_embeddings": ("max_seqlen", 131072),
            "final_logit_softcapping": ("logit_softcap", None),
        },
        _GEMMA_LINKS + QK_NORM_LINKS,
        rules=(Windows(6, "sliding_window_pattern"), RopeByLayerType(1e6, "rope_local_base_freq")),
        fixed=_GEMMA_BLOCK | {"qk_norm": "head"},
        only={"use_bidirectional_attention": False},
        reward_class="Gemma3TextForSequenceClassification",
        multimodal=Multimodal("gemma3", "Gemma3ForConditionalGeneration"),
        renames={"language_model.": "", "model.language_model.": "model."},
        left_out=("model.vision_tower.", "model.multi_modal_projector."),
    ),
    "olmo2": Family(
        "Olmo2ForCausalLM", _OLMO_KEYS, _OLMO_LINKS, rules=(Rope(),), fixed=_OLMO_BLOCK
    ),
    "olmo3": Family(
        "Olmo3ForCausalLM",
        _OLMO_KEYS | {"sliding_window": ("sliding_window", 4096)},
        _OLMO_LINKS,
        rules=(Windows(period=4), RopeByLayerType(5e5)),
        fixed=_OLMO_BLOCK,
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        LLAMA_KEYS
        | ATTENTION_BIAS
        | {
            "vocab_size": ("vocab_size", 128256),
            "hidden_size": ("dim", 2048),
            "num_hidden_layers": ("n_layers", 36),
            "num_attention_heads": ("n_heads", 16),
            "num_key_value_heads": ("n_kv_heads", 4),
            "max_position_embeddings": ("max_seqlen", 32768),
            "tie_word_embeddings": ("weight_tying", True),
            "sliding_window": ("sliding_window", None),
            "mlp_bias": ("ffn_bias", False),
        },
        LLAMA_LINKS,
        rules=(SmolLm3sLayers(), Rope(2e6)),
        unread=("max_window_layers",),
    ),
}
