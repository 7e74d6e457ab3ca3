"""Tiny transformers models of each family, with settings that no default would give."""

import copy

import torch
import transformers

VOCABULARY = 300
TOKENS = torch.randint(VOCABULARY, (2, 40), generator=torch.Generator().manual_seed(0))
_EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}

_LLAMA = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 37,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "rms_norm_eps": 0.02,
    "max_position_embeddings": 96,
    "pad_token_id": None,
}


def rope(kind="default", **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 731.0, **settings}}


_SCALED = {"factor": 6.0, "original_max_position_embeddings": 16}
_LONG = rope(
    "longrope",
    partial_rotary_factor=0.75,
    original_max_position_embeddings=24,
    short_factor=[1.0, 1.3, 1.9],
    long_factor=[1.5, 4.0, 9.0],
)
_ROUTED = _LLAMA | {"num_experts_per_tok": 3}
_QWEN_ROUTED = _ROUTED | {"num_experts": 8, "moe_intermediate_size": 20}
_DEEPSEEK = _ROUTED | {
    "num_key_value_heads": 6,
    "n_routed_experts": 12,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
    "kv_lora_rank": 20,
    "qk_rope_head_dim": 6,
    "qk_nope_head_dim": 8,
}
WITH_EXPERTS = {
    "mixtral": ("mixtral", _ROUTED | rope() | {"num_local_experts": 6, "sliding_window": 9}),
    "qwen2_moe": (
        "qwen2_moe",
        _QWEN_ROUTED | rope() | {"shared_expert_intermediate_size": 26, "mlp_only_layers": [1]},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        _QWEN_ROUTED | rope() | {"head_dim": 14, "norm_topk_prob": True, "decoder_sparse_step": 2},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        _DEEPSEEK
        | rope("yarn", beta_fast=2.0, beta_slow=0.1, mscale=0.7, mscale_all_dim=1.2, **_SCALED)
        | {"q_lora_rank": 24, "v_head_dim": 10, "n_shared_experts": 2},
    ),
    "deepseek_v3 without a query latent": (
        "deepseek_v3",
        _DEEPSEEK
        | rope()
        | {"q_lora_rank": None, "v_head_dim": 18, "rope_interleave": False, "attention_bias": True},
    ),
    "minimax_m2": (
        "minimax_m2",
        _ROUTED
        | {"rope_theta": 731.0, "num_local_experts": 8, "head_dim": 12, "rotary_dim": 6}
        | {"bos_token_id": None, "eos_token_id": None},
    ),
}
_DELTANET = {
    "max_position_embeddings": 160,
    "head_dim": 16,
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 7,
    "linear_conv_kernel_dim": 3,
}
_SHARED = {"shared_expert_intermediate_size": 26}
_MROPE = rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True)
_GRANITE = _LLAMA | {
    "max_position_embeddings": 160,
    "layer_types": ["mamba", "attention", "mamba"],
    "mamba_n_heads": 8,
    "mamba_d_state": 9,
    "shared_intermediate_size": 26,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.3,
}
_NEMOTRON = {key: _LLAMA[key] for key in _LLAMA.keys() - {"rms_norm_eps", "num_hidden_layers"}} | {
    "head_dim": 10,
    "max_position_embeddings": 160,
    "mamba_num_heads": 6,
    "mamba_head_dim": 10,
    "ssm_state_size": 9,
    "n_groups": 3,
    "layer_norm_epsilon": 0.02,
}
_BY_TYPE = {
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 731.0},
        "full_attention": {"rope_type": "yarn", "rope_theta": 95.0, **_SCALED},
    },
}
NEWER = {
    "gemma3": ("gemma3_text", _LLAMA | _BY_TYPE | {"head_dim": 10, "query_pre_attn_scalar": 7}),
    "olmo2": ("olmo2", _LLAMA | rope()),
    "olmo3": ("olmo3", _LLAMA | _BY_TYPE),
    "smollm3": (
        "smollm3",
        _LLAMA
        | rope()
        | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9},
    ),
    "deepseek_v2": (
        "deepseek_v2",
        _DEEPSEEK
        | rope("yarn", beta_fast=2.0, beta_slow=0.1, mscale=0.7, mscale_all_dim=1.2, **_SCALED)
        | {"q_lora_rank": 24, "v_head_dim": 10, "topk_method": "group_limited_greedy"},
    ),
    "deepseek_v2 lite": (
        "deepseek_v2",
        _DEEPSEEK | rope() | {"q_lora_rank": None, "v_head_dim": 8},
    ),
    "glm4_moe": (
        "glm4_moe",
        {key: value for key, value in _DEEPSEEK.items() if not key.startswith(("kv_", "qk_"))}
        | rope(partial_rotary_factor=0.5)
        | {"num_key_value_heads": 2, "head_dim": 12, "use_qk_norm": True, "attention_bias": True},
    ),
    "gpt_oss": (
        "gpt_oss",
        _ROUTED
        | {"num_local_experts": 6, "head_dim": 12, "sliding_window": 7, "swiglu_limit": 1.5},
    ),
    "qwen3_next": (
        "qwen3_next",
        _QWEN_ROUTED | _DELTANET | _SHARED | rope() | {"mlp_only_layers": [1]},
    ),
    "qwen3_5": ("qwen3_5_text", _LLAMA | _DELTANET | _MROPE | {"full_attention_interval": 2}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        {key: value for key, value in _QWEN_ROUTED.items() if key != "intermediate_size"}
        | (_DELTANET | _SHARED | _MROPE),
    ),
    "mamba2": (
        "mamba2",
        {"vocab_size": VOCABULARY, "hidden_size": 48, "num_hidden_layers": 2, "num_heads": 8}
        | {"head_dim": 12, "state_size": 9, "n_groups": 2, "layer_norm_epsilon": 0.02}
        | {"use_bias": True, "time_step_limit": (0.3, 0.9), "chunk_size": 16},
    ),
    "nemotron_h": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-M*-"}),
    "nemotron_h with experts": (
        "nemotron_h",
        _NEMOTRON
        | {"hybrid_override_pattern": "ME*-ME", "n_routed_experts": 6, "routed_scaling_factor": 1.7}
        | {"moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 26},
    ),
    "granite": ("granitemoehybrid", _GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0}),
    "granite with experts": (
        "granitemoehybrid",
        _GRANITE
        | rope()
        | {"num_local_experts": 6, "position_embedding_type": "rope", "mamba_n_groups": 2},
    ),
}
CASES = WITH_EXPERTS | {
    "llama": ("llama", _LLAMA | rope() | {"attention_bias": True, "mlp_bias": True}),
    "llama3": (
        "llama",
        _LLAMA
        | rope("llama3", low_freq_factor=0.5, high_freq_factor=2.0, **_SCALED)
        | {"tie_word_embeddings": True, "head_dim": 12},
    ),
    "llama linear": ("llama", _LLAMA | rope("linear", factor=3.0) | {"hidden_act": "gelu"}),
    "mistral": ("mistral", _LLAMA | rope() | {"sliding_window": 7, "head_dim": 10}),
    "qwen2": (
        "qwen2",
        _LLAMA
        | rope("yarn", beta_fast=2.0, beta_slow=0.1, **_SCALED)
        | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", _LLAMA | rope() | {"head_dim": 14, "tie_word_embeddings": True}),
    "gemma2": (
        "gemma2",
        _LLAMA
        | rope()
        | {"head_dim": 10, "sliding_window": 6, "query_pre_attn_scalar": 7}
        | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    ),
    "phi3": (
        "phi3",
        _LLAMA | _LONG | {"sliding_window": 11, "original_max_position_embeddings": 24},
    ),
    "gpt2": (
        "gpt2",
        {"vocab_size": VOCABULARY, "n_embd": 36, "n_layer": 2, "n_head": 4, "n_inner": 53}
        | {"n_positions": 70, "layer_norm_epsilon": 0.02, "activation_function": "gelu"},
    ),
    "bloom": (
        "bloom",
        {"vocab_size": VOCABULARY, "hidden_size": 42, "n_layer": 2, "n_head": 6}
        | {"layer_norm_epsilon": 0.02},
    ),
}


def _has_offset(kind, name):
    return kind.startswith(("gemma", "qwen3_next", "qwen3_5")) and "linear_attn" not in name


def random_model(case, **changes):
    """With large weights and uneven norms, under which a wrong convention shows."""
    kind, settings = (CASES | NEWER)[case]
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, **_EAGER)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight") and not _has_offset(kind, name)
        parameter.data.copy_(0.2 * torch.randn(parameter.shape, generator=generator) + is_gain)
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias.normal_(std=0.2, generator=generator)
    return model.eval()


def reload(folder):
    model, notes = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **_EAGER
    )
    assert not any(notes.values()), notes
    return model


def assert_same_logits(ours, theirs):
    # On each side of LongRoPE's switch, and for a recurrence in three chunks.
    has_chunks = ours._decoder.config.recurrent_mixers
    for tokens in (TOKENS.repeat(1, 4) if has_chunks else TOKENS, TOKENS[:, :12]):
        with torch.no_grad():
            expected = theirs(tokens).logits
        assert expected.std() > 0.3
        torch.testing.assert_close(ours.logits(tokens), expected, rtol=0, atol=1e-4)
