"""Settings that transformers 5 follows, and that another reader of exports does not.

Each was found by running transformers 4.57.6 or llama.cpp b9222, or in vLLM 0.36's source.
"""

from collections.abc import Iterator

from bytelatent.models.config import ModelConfig
from bytelatent.models.rope_config import YarnScaling
from bytelatent.pretrained.hf.family import FULL, Settings

_TRIED = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma2", "phi3", "gpt2", "bloom", "mixtral"),
    *("qwen2_moe", "qwen3_moe", "deepseek_v3", "minimax_m2", "diffusion_gemma", "blt"),
)
_UNKNOWN_TO = {
    "transformers 4.57": ("minimax_m2", "diffusion_gemma"),
    "vLLM": ("blt",),
    "llama.cpp": ("blt", "diffusion_gemma"),
}
_ACTIVATION_KEYS = {"gpt2": "activation_function", "gemma2": "hidden_activation"}


def unfollowed_settings(config: ModelConfig, theirs: Settings) -> dict[str, list[str]]:
    """Reader -> the keys of `theirs`, a config.json, on which it fails or gives other logits."""
    checks = {"transformers 4.57": _in_transformers_4, "vLLM": _in_vllm, "llama.cpp": _in_llama_cpp}
    found = {
        reader: list(check(config, theirs))
        for reader, check in checks.items()
        if theirs["model_type"] in _TRIED and theirs["model_type"] not in _UNKNOWN_TO[reader]
    }
    return {reader: keys for reader, keys in found.items() if keys}


def _in_transformers_4(config: ModelConfig, theirs: Settings) -> Iterator[str]:
    family = theirs["model_type"]
    if family == "phi3" and _has_own_amplitude(theirs):
        yield "rope_scaling"
    if family == "qwen2_moe" and _has_window(config) and FULL in theirs["layer_types"]:
        yield "layer_types"
    if family == "blt" and _has_window(config):
        yield "local_attention_window_len"


def _in_vllm(config: ModelConfig, theirs: Settings) -> Iterator[str]:
    family = theirs["model_type"]
    if family in ("deepseek_v3", "minimax_m2") and config.ties_head:
        yield "tie_word_embeddings"
    if family in ("mixtral", "minimax_m2") and config.activation != "silu":
        yield "hidden_act"
    if family == "deepseek_v3":
        if not theirs["rope_interleave"]:
            yield "rope_interleave"
        if config.rope_scaling and not isinstance(config.rope_scaling, YarnScaling):
            yield "rope_scaling"
    if family == "qwen3" and len(set(theirs["layer_types"])) > 1:
        yield "layer_types"


def _in_llama_cpp(config: ModelConfig, theirs: Settings) -> Iterator[str]:
    family = theirs["model_type"]
    if config.activation != ("gelu_tanh" if family in ("gpt2", "gemma2", "bloom") else "silu"):
        yield _ACTIVATION_KEYS.get(family, "hidden_act")
    if family != "gemma2" and _has_window(config):
        yield "sliding_window"
    if _has_own_amplitude(theirs) or _has_unusual_yarn(config):
        yield "rope_scaling"
    yield from (key for key, fits in _llama_cpp_assumes(config, theirs).items() if not fits)


def _llama_cpp_assumes(config: ModelConfig, theirs: Settings) -> dict[str, bool]:
    """For each key that it passes over in this family, whether the value is the one it takes."""
    has_only_experts = len(config.expert_layers) == config.n_layers
    match theirs["model_type"]:
        case "gpt2":
            return {"n_inner": config.ffn_width == 4 * config.dim}
        case "phi3":
            return {"head_dim": config.head_width * config.n_heads == config.dim}
        case "gemma2":
            is_27b = config.n_layers == 46  # which it knows by that, and scales otherwise
            scalar = config.dim // config.n_heads if is_27b else config.head_width
            alternating = [layer % 2 == 0 for layer in range(config.n_layers)]
            sliding = [kind != FULL for kind in theirs["layer_types"]]
            return {
                "rope_theta": config.rope_theta == 10_000,
                "query_pre_attn_scalar": theirs["query_pre_attn_scalar"] == scalar,
                "attn_logit_softcapping": config.attention_softcap is not None,
                "final_logit_softcapping": config.logit_softcap is not None,
                "tie_word_embeddings": config.weight_tying,
                "layer_types": sliding == alternating or not _has_window(config),
            }
        case "qwen2_moe" | "qwen3_moe" as family:
            key = "mlp_only_layers" if theirs["mlp_only_layers"] else "decoder_sparse_step"
            normalizes = family == "qwen3_moe"
            return {"norm_topk_prob": theirs["norm_topk_prob"] == normalizes, key: has_only_experts}
        case "deepseek_v3":
            return {
                "rope_interleave": theirs["rope_interleave"],
                "q_lora_rank": theirs["q_lora_rank"] is not None,
                "rms_norm_eps": config.norm_eps == 1e-6,  # The latents' norms always have that.
            }
        case "minimax_m2":
            return {"tie_word_embeddings": not config.weight_tying}
    return {}


def _has_window(config: ModelConfig) -> bool:
    windows = map(config.window_of, range(config.n_layers))
    return any(window and window < config.context_length for window in windows)


def _has_own_amplitude(theirs: Settings) -> bool:
    """A Phi-3's LongRoPE has more than three keys only if its lengths imply another."""
    return theirs["model_type"] == "phi3" and len(theirs["rope_scaling"] or {}) > 3


def _has_unusual_yarn(config: ModelConfig) -> bool:
    if not isinstance(yarn := config.rope_scaling, YarnScaling):
        return False
    mscale = 1.0 if config.mla else None
    usual = (32, 1, None, mscale, mscale)
    own = (yarn.beta_fast, yarn.beta_slow, yarn.attention_factor, yarn.mscale, yarn.mscale_all_dim)
    return own != usual
